import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

import fnx
from fnx.cli import main
from fnx.cli.streaming import as_json
from fnx.ple import TableOptions
from fnx.reference import ReferenceDecoder
from fnx.train.corpus import train_tokenizer
from fnx.weights import PRESETS, Checkpoint, random_weights, read, read_table, save
from tests.support import some_tokens, tiny


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
  """A folder with a model and its inputs. Its engine is kept, so each program compiles once."""
  root = tmp_path_factory.mktemp("cli")
  files = {
    "tokenizer.json": train_tokenizer(["hello hello"], 257).to_str().encode(),
    "chat_template.jinja": b"Q: {{ messages[0].content }} A:",
  }
  config = tiny(vocab_size=257, layer_types=("linear_attention",))
  save(dataclasses.replace(random_weights(config), files=files), root / "model")
  np.save(root / "tokens.npy", some_tokens(12))
  np.save(root / "floats.npy", np.ones(3))
  (root / "text.npy").write_text("1 2 3")
  (root / "llama").mkdir()
  (root / "llama/config.json").write_text('{"model_type": "llama"}')
  shared = fnx.load(root / "model", table_options=TableOptions(cache_bytes=0))

  def load(path, *, prefix_budget=0, real=fnx.load, **options):
    if (path.found.path.name if isinstance(path, Checkpoint) else path) != "model":
      return real(path, **options)
    shared.prefixes.clear()
    shared.prefixes.budget = prefix_budget
    return shared

  with pytest.MonkeyPatch.context() as patch:
    patch.chdir(root)
    patch.setattr(fnx, "load", load)
    yield


def engine():
  return fnx.load("model")


def test_json_is_one_object_with_the_result_of_the_same_call(capsys):
  settings = {"temperature": 2.0, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "presence_penalty": 1.0}
  flags = [f"--{name}={value}" for name, value in settings.items()]
  main(["generate", "--model=model", "--tokens=tokens.npy", "--seed=4", "--json", *flags])
  printed = json.loads(capsys.readouterr().out)
  expected = as_json(engine().generate(some_tokens(12), seed=4, **settings))
  timings = {name: printed[name] for name in printed if name.endswith("_s")}
  assert printed == {**expected, **timings}
  assert list(printed) == [
    *("tokens", "text", "finish_reason", "prompt_tokens", "cached_tokens", "prefilled_tokens"),
    *("rounds", "drafted", "accepted", "drafted_by_depth", "accepted_by_depth", "ngram_rows"),
    *("ngram_dedup_rows", "ngram_cache_hits", "ngram_disk_reads", "ngram_pages"),
    *("ngram_prefetch_unused", "ngram_blocked_s", "expert_bytes", "expert_blocked_s"),
    *(
      "expert_hits",
      "expert_misses",
      "compile_s",
      "prefill_s",
      "decode_s",
      "backend",
      "arithmetic",
    ),
  ]


def test_standard_output_holds_only_the_streamed_text_of_a_chat(capsys):
  main(["generate", "--model=model", "--prompt=hi", "--chat", "--temperature=1", "--stop_tokens="])
  printed = capsys.readouterr()
  assert printed.out == engine().generate("Q: hi A:", temperature=1, stop_tokens=[]).text + "\n"
  assert "tokens per round" in printed.err


def test_score_writes_float32_logits_from_the_model_or_the_reference():
  main(["score", "--model=model", "--tokens=tokens.npy", "--out=model.npy"])
  main(["score", "--model=model", "--tokens=tokens.npy", "--out=reference.npy", "--reference"])
  expected = ReferenceDecoder(engine().config, engine().weights.tensors()).score(some_tokens(12))
  np.testing.assert_array_equal(np.load("model.npy"), engine().score(some_tokens(12)), strict=True)
  np.testing.assert_array_equal(np.load("reference.npy"), expected.astype(np.float32), strict=True)


@pytest.mark.parametrize(
  ("arguments", "cause"),
  [
    ("talk", "unknown command"),
    ("generate", "one of --prompt=TEXT"),
    ("generate --prompt=a --tokens=tokens.npy", "one of --prompt=TEXT"),
    ("generate --prompt=", "empty"),
    ("generate --prompt=a b", "unexpected argument 'b'"),
    ("generate --prompt=a --colour=red", "colour"),
    ("generate --prompt=a --depth=-1", "--depth"),
    ("generate --prompt=a --max_tokens=many", "--max_tokens"),
    ("generate --prompt=a --top_p=1.5", "top_p"),
    ("generate --prompt=a --dtype=float16", "--dtype"),
    ("generate --prompt=a --stop_tokens=1,x", "--stop_tokens"),
    ("generate --prompt=a --model=nowhere", "nowhere does not exist"),
    ("generate --prompt=a --model=llama", "'llama'"),
    ("generate --prompt=a --model=tokens.npy", "is a file"),
    ("generate --model=model --tokens=nowhere.npy", "nowhere.npy"),
    ("generate --model=model --tokens=text.npy", "cannot be read as a .npy file"),
    ("generate --model=model --tokens=floats.npy", "integers"),
    ("score --prompt=a", "--out"),
    ("score --prompt=a --out=nowhere/out.npy", "folder that exists"),
    ("score --tokens=tokens.npy --out=tokens.npy", "overwrite"),
    ("generate --prompt=a --prefix_cache=model", "not a prefix cache"),
    ("generate --prompt=a --table=nowhere", "nowhere does not exist"),
    ("generate --prompt=a --hotness=text.npy", "text.npy cannot be read"),
    ("generate --prompt=a --prefetch=yes", "--prefetch"),
    ("table shrink", "unknown command 'table shrink'"),
    ("table pack", "--out"),
    ("table pack --out=text.npy", "not a whole packed table"),
    ("table pack --out=rows --bits=7", "bits must be"),
    ("table pack --out=rows --bits=4 --group_size=3", "whole groups"),
    ("table hotness --out=hot.npy", "--data"),
    ("draft-vocab --out=ids.npy --tokens=tokens.npy --size=9999999", "--size"),
    ("generate --prompt=a --draft_vocab=absent.npy", "absent.npy"),
    ("generate --prompt=a --draft_vocab=floats.npy", "ids"),
    ("table hotness --out=hot.npy --tokens=floats.npy", "integer ids"),
    ("table hotness --out=hot.npy --data=model --model=model", "not UTF-8"),
    ("plan --device_gib=nan", "--device_gib must be finite"),
    ("generate --prompt=a --processes=2", "go together"),
    ("generate --prompt=a --processes=2 --prefix_cache=new", "several processes"),
    ("generate --prompt=a --logit_bias=3", "--logit_bias"),
    ("generate --prompt=a --batch=2", "needs --requests"),
    ("generate --requests=text.npy --prompt=a", "takes the place"),
    ("generate --prompt_file=floats.npy", "not UTF-8"),
    ("generate --tokens=llama/config.json", "list of token ids"),
    ("chat --template_options=[]", "--template_options"),
    ("serve --api_key=", "key is empty"),
    ("diff one.safetensors", "two traces"),
    ("diff text.npy text.npy", "not a readable safetensors"),
    ("init --out=model", "not an empty folder"),
    ("init --preset=huge --out=new", "--preset"),
    ("train --out=run", "--data"),
    ("train --data=llama --out=model", "not empty"),
    ("train --data=llama --out=run --steps=0", "steps"),
  ],
)
def test_bad_input_gets_one_line_that_names_the_cause(arguments, cause, capsys):
  with pytest.raises(SystemExit) as stopped:
    main(arguments.split())
  printed = capsys.readouterr()
  assert (stopped.value.code, printed.out, printed.err.count("\n")) == (1, "", 1)
  assert cause in printed.err


def test_a_second_run_resumes_from_the_prefix_cache_folder(capsys):
  results = []
  for _ in range(2):
    main(["generate", "--model=model", "--tokens=tokens.npy", "--prefix_cache=cache", "--json"])
    results.append(json.loads(capsys.readouterr().out))
  assert [result["cached_tokens"] for result in results] == [0, 12]
  assert results[0]["tokens"] == results[1]["tokens"]


def test_a_table_is_packed_and_its_hottest_rows_listed(tmp_path):
  main(["table", "pack", "--model=model", f"--out={tmp_path}/rows", "--pad"])
  packed, tokens = read_table("model", table_file=tmp_path / "rows"), some_tokens(12)
  np.testing.assert_array_equal(packed.gather(tokens), read_table("model").gather(tokens))
  (tmp_path / "text.txt").write_text("aaaaaa<|endoftext|>", encoding="utf-8-sig")
  main(["table", "hotness", "--model=model", f"--data={tmp_path}/text.txt", "--out=hot.npy"])
  (a,), listed = engine().encode("a"), np.load("hot.npy")
  assert set(listed[:3]) == set(packed.hashes[0].row_ids([a, a, a])[0, :3])
  assert (listed.dtype, len(listed)) == (np.int64, len(set(listed)))


def test_a_draft_vocabulary_is_ranked_by_a_corpus_and_changes_no_token(tmp_path, capsys):
  np.save(tmp_path / "corpus.npy", [[9, 40, 40, 30, 40, 30]])
  ranked = tmp_path / "ranked.npy"
  main(
    [
      "draft-vocab",
      "--model=model",
      f"--tokens={tmp_path}/corpus.npy",
      "--size=60",
      f"--out={ranked}",
    ]
  )
  assert "60 ids, which make up 100.0%" in capsys.readouterr().err
  listed = np.load(ranked).tolist()
  assert engine().config.eos_token_id in listed[: listed.index(40)] and len(set(listed)) == 60
  assert listed[listed.index(40) :][:3] == [40, 30, 9]
  replies = []
  for flag in ("--depth=3", f"--draft_vocab={ranked}", "--draft_vocab=60"):
    main(["generate", "--model=model", "--tokens=tokens.npy", "--json", flag])
    replies.append(json.loads(capsys.readouterr().out)["tokens"])
  assert replies[0] == replies[1] == replies[2]


def test_init_writes_a_checkpoint_with_no_weight_at_zero():
  main(["init", "--preset=tiny", "--out=random"])
  weights = read("random")
  assert weights.config == PRESETS["tiny"]
  assert all(tensor.all() for name, tensor in weights.tensors().items() if "offsets" not in name)


def test_help_lists_a_commands_flags(capsys):
  main(["generate", "--help"])
  assert "--presence_penalty" in capsys.readouterr().out


def test_the_real_process_prints_no_traceback(request):
  command = [sys.executable, "-m", "fnx", "generate", "--prompt=a", "--stop_tokens=99999"]
  done = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
  assert (done.returncode, done.stderr) == (
    1,
    "fnx: a stop token must be from 0 to 1023, not 99999\n",
  )
