"""The contract with images, and the ways to give one."""

import dataclasses
import json

import jax
import numpy as np
import openai
import pytest

import fnx
from fnx.cli import main
from fnx.diagnostics import compare_traces, read_trace, record_trace
from fnx.engine.vision import Tower
from fnx.weights import StoredTower, random_weights, read, save
from tests.chats import chat_engine, serving
from tests.pictures import (
  END,
  MARKED,
  PAD,
  START,
  TOWER,
  VIDEO,
  data_url,
  noise,
  saved,
  seeing_engine,
  seeing_weights,
)
from tests.support import FIXTURES, assert_same_bits

WIDE, TALL = noise(13, 21), noise(19, 9)  # 3 x 5 and 5 x 2 tokens
BOTH = [WIDE, TALL]
PROMPT = [*range(9), *MARKED, 7, *MARKED, 1, 2]  # the images lie at 10 to 24 and 28 to 37
TEXT = list(range(40, 75))
HOT = {"max_tokens": 12, "temperature": 2.0, "chunk": 16, "stop_tokens": [], "logprobs": 0}


def cold(prompt, **settings):
  seeing_engine().prefixes.clear()
  return seeing_engine().generate(prompt, **HOT | settings)


def bits(result):
  return result.tokens, result.logprobs


def chat(*parts):
  return [{"role": "user", "content": [*parts, {"type": "text", "text": "Hi"}]}]


@pytest.fixture
def passes(monkeypatch):
  """The sizes in tokens of the images that have passed the tower."""
  seen = []

  def stages(tower, image, run, real=Tower.stages):
    seen.append(image.tokens)
    return real(tower, image, run)

  monkeypatch.setattr(Tower, "stages", stages)
  return seen


def test_no_chunk_changes_a_bit_and_each_image_passes_the_tower_once(passes):
  engine = seeing_engine()
  whole = engine.score(PROMPT, images=BOTH, chunk=16)
  assert whole.shape == (41, 268) and passes == [15, 10]
  assert_same_bits(engine.score(PROMPT, images=BOTH, chunk=3), whole)
  other = engine.score(PROMPT, images=[WIDE, ~TALL], chunk=16)
  assert np.flatnonzero((other != whole).any(1)).tolist() == list(range(28, 41))


def test_drafted_decoding_has_the_bits_of_scoring():
  result = cold(PROMPT, images=BOTH)
  assert result.accepted and result.prompt_tokens == 41
  tokens = [*PROMPT, *result.tokens]
  mixed, text = seeing_engine().logprobs([tokens, TEXT], images=[BOTH, []], width=2)
  assert mixed.logprobs[-12:] == result.logprobs
  assert text.logprobs == cold(TEXT, echo=True).prompt_logprobs


def test_a_batch_mixes_text_and_images_and_decodes_while_the_tower_runs():
  requests = [(TEXT, None), (PROMPT, BOTH), (PROMPT, [~WIDE, TALL])]
  solo = [bits(cold(prompt, images=images, max_tokens=24)) for prompt, images in requests]
  seeing_engine().prefixes.clear()
  batch = seeing_engine().batch(2, chunk=16)
  settings = {name: x for name, x in HOT.items() if name != "chunk"} | {"max_tokens": 24}
  tickets = [batch.submit(prompt, images=images, **settings) for prompt, images in requests]
  while not tickets[0].done:
    before = len(tickets[0].tokens)
    batch.step()
    assert not before or len(tickets[0].tokens) > before
  assert [bits(ticket.result()) for ticket in tickets] == solo


def test_a_prefix_is_reused_up_to_the_first_image_with_other_pixels(passes):
  turn = [*PROMPT, *cold(PROMPT, images=BOTH).tokens, 3, 4]
  for images, cached, seen in (
    (BOTH, 52, []),
    ([WIDE, ~TALL], 16, [15, 10]),  # it resumes inside the first image
    ([~WIDE, TALL], 0, [15, 10]),
    ([WIDE.swapaxes(0, 1), TALL], 0, [15, 10]),
  ):
    expected = cold(turn, images=images)
    cold(PROMPT, images=BOTH)
    passes.clear()
    resumed = seeing_engine().generate(turn, images=images, **HOT)
    assert (bits(resumed), resumed.cached_tokens, passes) == (bits(expected), cached, seen)


def test_saved_prefixes_keep_their_images(tmp_path, passes, monkeypatch):
  engine = seeing_engine()
  turn = [*PROMPT, *cold(PROMPT, images=BOTH).tokens, 3, 4]
  engine.save_prefixes(tmp_path)
  expected = cold(turn, images=BOTH)
  for is_rebuilt in (False, True):
    if is_rebuilt:
      monkeypatch.setattr(type(fnx.ops.find_backend("auto")), "arithmetic", 99)
    engine.prefixes.clear()
    passes.clear()
    engine.load_prefixes(tmp_path)
    resumed = engine.generate(turn, images=BOTH, **HOT)
    assert (bits(resumed), resumed.cached_tokens, bool(passes)) == (bits(expected), 52, is_rebuilt)
  next(tmp_path.glob("images/*.png")).write_bytes(saved(TALL))
  with pytest.raises(fnx.FnxError, match="png is damaged"):
    engine.load_prefixes(tmp_path)


def test_prefixes_of_another_tower_are_not_taken_as_they_are(tmp_path, monkeypatch):
  cold(PROMPT, images=BOTH)
  seeing_engine().save_prefixes(tmp_path)
  tower = random_weights(seeing_weights().config, seed=1, vision=TOWER).vision
  other = fnx.Engine(dataclasses.replace(seeing_weights(), vision=tower), prefix_budget=2**30)
  rebuilt = []
  monkeypatch.setattr(other, "generate", lambda prompt, *_, **__: rebuilt.append(len(prompt)))
  other.load_prefixes(tmp_path)
  assert 52 in rebuilt and not other.prefixes


def test_text_never_reads_the_tower(monkeypatch):
  monkeypatch.delattr(StoredTower, "__init__")
  monkeypatch.setattr(seeing_engine()._programs, "tower", None)
  assert len(cold(TEXT).tokens) == 12


@pytest.mark.parametrize(
  "part",
  [
    {"type": "image", "image": WIDE},
    {"type": "image", "url": data_url(WIDE)},
    {"type": "image", "base64": data_url(WIDE).split(",")[1]},
    {"type": "image_url", "image_url": {"url": data_url(WIDE), "detail": "auto"}},
    {"image": saved(WIDE)},
  ],
)
def test_an_image_part_is_the_same_prompt_as_a_listed_image(part):
  expected = cold("Hi", chat=True, images=[WIDE])
  assert bits(cold(chat(part))) == bits(cold(chat({"type": "image"}), images=[WIDE]))
  assert bits(cold(chat(part))) == bits(expected)


def test_a_pad_that_a_message_spells_out_stays_text():
  ids = seeing_engine().encode("<|vision_start|><|image_pad|>", chat=True, images=[WIDE]).tolist()
  assert (ids.count(START), ids.count(PAD)) == (1, 15)


@pytest.mark.parametrize(
  ("prompt", "images", "cause"),
  [
    (PROMPT, [WIDE], "2 image pads .* but 1 image was"),
    (MARKED, BOTH, "1 image pad .* but 2 images were"),
    (MARKED, None, "1 image pad .* but 0 images were"),
    ("Hi", [WIDE], "0 image pads"),
    (MARKED, "a.png", "images must be"),
    (MARKED, [noise(200, 200)], "2502 tokens up to image 1, past the context limit"),
    ([START, VIDEO, END], None, "video"),
    (chat({"type": "video", "video": "a.mp4"}), None, "kind video"),
    (chat({"type": "image"}), None, "1 image parts without a picture"),
    (chat({"type": "image", "image": WIDE}), [WIDE], "images lists 1"),
    (chat({"type": "image", "image": WIDE, "max_pixels": 9}), None, "max_pixels"),
  ],
)
def test_a_bad_request_is_refused_by_its_cause(prompt, images, cause):
  with pytest.raises(fnx.FnxError, match=cause):
    seeing_engine().generate(prompt, images=images)


def test_an_image_needs_a_tower_and_a_template_that_writes_it():
  with pytest.raises(fnx.FnxError, match="no vision tower"):
    chat_engine().encode("Hi", chat=True, images=[WIDE])
  blind = {"chat_template": (FIXTURES / "chat_template.jinja").read_text()}
  with pytest.raises(fnx.FnxError, match="template leaves it out"):
    seeing_engine().encode("Hi", chat=True, images=[WIDE], template_options=blind)


def test_a_trace_names_the_tower_and_a_diff_finds_a_fault_in_it():
  trace = record_trace(seeing_engine(), PROMPT, images=BOTH)
  assert_same_bits(trace["lm_head"], seeing_engine().score(PROMPT, images=BOTH, chunk=16))
  positions = trace["model.language_model.position_ids"]
  assert positions[[9, 10, 24, 25, 37, 38]].tolist() == [
    *([9, 9, 9], [10, 10, 10], [10, 12, 14]),
    *([15, 15, 15], [18, 22, 19], [23, 23, 23]),
  ]
  name = "model.visual.blocks.1.attn.proj"
  assert (trace[name].shape, trace["model.visual.merger"].shape) == ((100, 24), (25, 26))
  wrong = trace | {
    name: trace[name] + (np.arange(100) >= 68)[:, None],
    "lm_head": -trace["lm_head"],
  }
  first = compare_traces(trace, wrong).first
  assert (first.name, first.position) == (name, 30)


def test_the_commands_take_images(tmp_path, monkeypatch, capsys):
  monkeypatch.chdir(tmp_path)
  save(seeing_weights(), "model")
  monkeypatch.setattr(fnx, "load", lambda *_, **__: seeing_engine())
  (tmp_path / "a.png").write_bytes(saved(WIDE))
  (tmp_path / "b,c.png").write_bytes(saved(TALL))
  np.save("ids.npy", PROMPT)
  flags = ["--model=model", "--tokens=ids.npy", "--image=a.png", "--image=b,c.png", "--chunk=16"]
  main(["score", *flags, "--out=logits.npy"])
  assert_same_bits(np.load("logits.npy"), seeing_engine().score(PROMPT, images=BOTH, chunk=16))
  main(["score", *flags, "--reference", "--out=reference.npy"])
  np.testing.assert_allclose(np.load("reference.npy"), np.load("logits.npy"), rtol=0, atol=1e-4)
  main(["trace", *flags, "--out=trace.safetensors"])
  assert_same_bits(read_trace("trace.safetensors")["lm_head"], np.load("logits.npy"))
  with pytest.raises(SystemExit):
    main(["score", *flags, "--out=a.png"])
  assert "--out would overwrite --image" in capsys.readouterr().err

  expected = cold(PROMPT, images=BOTH).tokens
  hot = ["--max_tokens=12", "--temperature=2", "--stop_tokens="]
  main(["generate", *flags, *hot, "--json"])
  assert json.loads(capsys.readouterr().out)["tokens"] == expected
  (tmp_path / "lines").write_text(json.dumps({"prompt": PROMPT, "images": ["a.png", "b,c.png"]}))
  main(["generate", "--model=model", "--requests=lines", "--chunk=16", *hot])
  assert json.loads(capsys.readouterr().out)["tokens"] == expected


def test_init_adds_a_tower_and_changes_no_other_weight(tmp_path):
  main(["init", f"--out={tmp_path}/text"])
  main(["init", f"--out={tmp_path}/both", "--tower"])
  text, both = read(tmp_path / "text"), read(tmp_path / "both")
  jax.tree.map(assert_same_bits, text.params, both.params)
  assert not text.vision and StoredTower(both).config.depth == 2


def test_the_server_takes_data_urls_and_no_other(tmp_path):
  (tmp_path / "a.png").write_bytes(saved(WIDE))
  with serving(seeing_engine()) as url:
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)

    def ask(url, kind="image_url"):
      messages = chat({"type": kind, kind: {"url": url}})
      hot = {"max_tokens": 12, "temperature": 2.0, "seed": 0, "logprobs": True}
      return client.chat.completions.create(model="tiny", messages=messages, **hot)

    reply = ask(data_url(WIDE))
    expected = cold("Hi", chat=True, images=[WIDE], stop_tokens=None)
    assert [each.logprob for each in reply.choices[0].logprobs.content] == expected.logprobs
    assert reply.usage.prompt_tokens == expected.prompt_tokens
    for other in (f"{url}/models", str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
      with pytest.raises(openai.BadRequestError, match="should be a data URL"):
        ask(other)
    with pytest.raises(openai.BadRequestError, match="image 1 is not an image"):
      ask("data:image/png;base64,AAAA")
    with pytest.raises(openai.BadRequestError, match="video_url"):
      ask(data_url(WIDE), "video_url")
