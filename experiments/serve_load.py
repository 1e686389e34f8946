"""Does the server keep the contract, its memory and the batch's speed under many clients?

With `--batch=32`, 32 clients stream replies of 64 to 191 tokens from the bundled model for 10
minutes or `--seconds`, and a tenth of them hang up. Each reply is then compared with its solo run.
The memory grows until the prefix cache reaches its budget. Throughput is timed apart, in turns with
the same requests through `Batch`. The clients share the server's cores.
"""

import asyncio
import contextlib
import dataclasses
import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from tqdm import tqdm

import fnx
from experiments.support import report
from fnx.diagnostics import harness

_CLIENTS = flags.DEFINE_integer("clients", 32, "At once; --quick is 2.", 1)
_SECONDS = flags.DEFINE_integer("seconds", 600, "Of the soak; --quick is 2.", 1)
_TIMED = flags.DEFINE_integer("timed", 128, "Requests in each timed pass; --quick is 4.", 1)
_HANG_UP_EVERY = 10
_JOIN_EVERY_S = 0.1
_DISTINCT = 512  # requests, each of which is run alone too


@dataclasses.dataclass
class Reply:
  number: int
  began: float
  tokens: list[int] = dataclasses.field(default_factory=list)
  arrivals: list[float] = dataclasses.field(default_factory=list)  # of its pieces
  is_whole: bool = False


def request(number: int, vocab_size: int) -> dict[str, Any]:
  """Under the names that both the server and `Batch.submit` take."""
  number %= _DISTINCT
  generator = np.random.default_rng(number)
  prompt = generator.integers(1, vocab_size, size=generator.integers(20, 60)).tolist()
  most = int(generator.integers(64, 192))
  return {"prompt": prompt, "max_tokens": most, "temperature": 0.7, "seed": number}


@contextlib.contextmanager
def server(width: int) -> Iterator[tuple[int, int]]:
  """Yields its port on the loopback address, and its process id."""
  command = [sys.executable, "-m", "fnx", "serve", "--port=0", f"--batch={width}"]
  command += report.model_flag()
  with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
    assert process.stderr
    try:
      line = ""
      for line in process.stderr:
        if line.startswith("Serving"):
          break
      else:
        raise fnx.FnxError(f"the server did not start: {line}")
      threading.Thread(target=lambda: all(process.stderr or ()), daemon=True).start()  # its log
      yield int(line.rpartition(":")[2].partition("/")[0]), process.pid
    finally:
      process.terminate()


async def ask(port: int, number: int, vocab_size: int, hangs_up: bool, **changes: Any) -> Reply:
  """Over a bare socket: a full client would take a share of the cores that it is measuring."""
  streamed = {"stream": True, "return_token_ids": True}
  salt = {"cache_salt": str(number // _DISTINCT)}  # so that the prefix cache keeps growing
  body = json.dumps(request(number, vocab_size) | streamed | salt | changes)
  reply = Reply(number, time.perf_counter())
  reader, writer = await asyncio.open_connection("127.0.0.1", port)
  head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
  writer.write((head + body).encode())
  with contextlib.closing(writer):
    if b" 200 " not in (status := await reader.readline()):
      raise fnx.FnxError(f"the server answered {status!r}")
    async for line in reader:
      reply.is_whole = line.startswith(b"data: [DONE]")
      if line.startswith(b"data: {"):
        reply.tokens += json.loads(line[6:])["choices"][0]["token_ids"]
        reply.arrivals.append(time.perf_counter())
      if reply.is_whole or (hangs_up and len(reply.tokens) > number % 37):
        break
  return reply


def serve(port: int, numbers: Iterator[int], clients: int, vocab: int, soak: bool) -> list[Reply]:
  async def client() -> list[Reply]:
    return [await ask(port, n, vocab, soak and not n % _HANG_UP_EVERY) for n in numbers]

  async def all_clients() -> list[list[Reply]]:
    return await asyncio.gather(*(client() for _ in range(clients)))

  return [reply for replies in asyncio.run(all_clients()) for reply in replies]


async def longest_gap(port: int, joiners: int, vocab: int) -> float:
  """In one stream, while more clients join. The last wants a program that is not prepared."""

  async def joiner(number: int) -> Reply:
    await asyncio.sleep(_JOIN_EVERY_S * number)
    return await ask(port, number, vocab, False, logprobs=5 if number == joiners else None)

  length = 200 if report.QUICK.value else 2000
  first = ask(port, 0, vocab, False, max_tokens=length, ignore_eos=True)
  reply, *_ = await asyncio.gather(first, *map(joiner, range(1, joiners + 1)))
  return float(np.diff([reply.began, *reply.arrivals]).max())


def resident_mib(pid: int) -> float:
  return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def main() -> None:
  quick = report.QUICK.value
  clients, seconds, timed = (2, 2, 4) if quick else (_CLIENTS.value, _SECONDS.value, _TIMED.value)
  engine = fnx.load(report.MODEL.value, prefix_budget=2**32)
  batch = engine.batch(clients)
  vocab = engine.config.vocab_size
  memory: list[tuple[float, float]] = []

  def of_pass(number: int) -> range:
    return range(number * timed, (number + 1) * timed)

  def through_a_batch(number: int) -> dict[str, float]:
    engine.prefixes.clear()
    began = time.perf_counter()
    tickets = [batch.submit(**request(n, vocab)) for n in of_pass(number)]
    count = sum(len(ticket.result().tokens) for ticket in tickets)
    return {"seconds": (time.perf_counter() - began) / count}

  with server(clients) as (port, pid):

    def through_the_server(number: int) -> dict[str, float]:
      began = time.perf_counter()
      replies = serve(port, iter(of_pass(number)), clients, vocab, soak=False)
      return {"seconds": (time.perf_counter() - began) / sum(len(x.tokens) for x in replies)}

    def until_the_end() -> Iterator[int]:
      with tqdm(desc="soaking", total=seconds, unit="s") as bar:
        while (elapsed := time.perf_counter() - began) < seconds:
          bar.update(int(elapsed) - bar.n)
          memory.append((elapsed, resident_mib(pid)))
          yield 16 * _DISTINCT + len(memory)  # under salts that no earlier pass has had

    arms = {"batch": through_a_batch, "server": through_the_server}
    gap = asyncio.run(longest_gap(port, min(clients - 1, 7), vocab))
    batch.prepare()
    for arm in arms.values():
      arm(6)
    trials = harness.alternate(arms, 1 if quick else 3, "timing")
    began = time.perf_counter()
    replies = serve(port, until_the_end(), clients, vocab, soak=True)
    memory.append((time.perf_counter() - began, resident_mib(pid)))

  engine.prefixes.budget = 0
  engine.prefixes.clear()
  differing = 0
  numbers = tqdm({reply.number % _DISTINCT for reply in replies}, "solo runs", unit="request")
  solos = {number: engine.generate(**request(number, vocab)).tokens for number in numbers}
  for reply in replies:
    solo = solos[reply.number % _DISTINCT]
    differing += reply.tokens != (solo if reply.is_whole else solo[: len(reply.tokens)])
  waits = np.array([reply.arrivals[0] - reply.began for reply in replies if reply.arrivals])
  settled = [size for at, size in memory if at > seconds / 4]
  soak = {
    "clients": clients,
    "requests": len(replies),
    "hung_up": sum(not reply.is_whole for reply in replies),
    "tokens": sum(len(reply.tokens) for reply in replies),
    "differing": differing,
    "longest_gap_s": gap,
    "first_token_median_s": float(np.median(waits)),
    "first_token_p99_s": float(np.quantile(waits, 0.99)),
    "memory_mib": settled[-1],
    "growth_mib": settled[-1] - settled[0],
  }
  speeds = {f"{name}_tokens_per_s": 1 / trial.median("seconds") for name, trial in trials.items()}
  speeds |= harness.ratios(trials["server"], trials["batch"], "seconds")
  report.publish({"soak": [soak], "throughput": [speeds]})
  with report.plot("serve_load", 2) as (sizes, latencies):
    sizes.plot(*zip(*memory, strict=True))
    sizes.set(xlabel="time under load, s", ylabel="resident memory, MiB")
    sizes.set(title="The server's memory", ylim=(0, 1.2 * max(size for _, size in memory)))
    latencies.hist(waits, 40)
    latencies.set(xlabel="wait, s", ylabel="requests", title="Time to the first token")
  if differing:
    raise fnx.FnxError(f"{differing} replies differ from their solo runs")


if __name__ == "__main__":
  report.run(main)
