"""Finding a draft head, judging its norms, and going on without one that will not do."""

import dataclasses

import jax
import numpy as np
import pytest

from fnx import FnxError
from fnx.model import FlashNext, forward_draft, initial_draft_state
from fnx.weights import Checkpoint, read, save
from fnx.weights.formats import head_norms, norms, tuned
from fnx.weights.formats.matrices import Matrix
from fnx.weights.tree import param_shapes
from tests import stored_packs as packs
from tests.quantised_packs import CONFIG, assert_values
from tests.stored_packs import assert_same, values

# The first five are the published head's. The others are made up to mislead.
RAW_MEANS = {
  "pre_fc_norm_embedding": -0.764,
  "pre_fc_norm_hidden": -0.328,
  "attn_hyper_connection.hc_norm": 0.275,
  "q_norm": 2.68,
  "hyper_connection_mixer.hc_norm": 3.79,
  "k_norm": 2.5,
  "mlp_hyper_connection.hc_norm": 0.95,
  "q_layernorm": -0.7,
  "k_layernorm": 0.6,
}
FOLDED = {"raw": [], "folded": list(RAW_MEANS), "mixed": list(RAW_MEANS)[2:]}
GGUF_NAMES = [
  "nextn.enorm",
  "nextn.hnorm",
  "hc_attn_norm",
  "attn_q_norm",
  "nextn.hc_head_norm",
  "attn_k_norm",
  "hc_ffn_norm",
  "indexer.q_norm",
  "indexer.k_norm",
]


def with_means(head, means):
  """By the ends of their modules' names. Each is a multiple of 1/256, so adding 1 is exact."""
  return head | {
    name: np.full_like(x, round(mean * 256) / 256)
    for name, x in head.items()
    for part, mean in means.items()
    if name.endswith(f".{part}.weight")
  }


def real_means(folded):
  return {part: mean + (part in folded) for part, mean in RAW_MEANS.items()}


def as_mlx(head):
  head = dict(head)
  module = "mtp.layers.0.mlp."
  gate, up = np.split(head.pop(f"{module}experts.gate_up_proj"), 2, axis=1)
  stacks = {"gate": gate, "up": up, "down": head.pop(f"{module}experts.down_proj")}
  return head | {f"{module}switch_mlp.{part}_proj.weight": x for part, x in stacks.items()}


def write_model(root, place, head):
  trunk = packs.published_tensors(head=False)
  if place == "shard":
    return packs.write_index(root / "m", {"a.safetensors": trunk, "b.safetensors": head})
  if place == "sidecar":
    packs.write_folder(root / "m", head, "mtp.safetensors")
  if place == "sibling":
    packs.write_folder(root / "m-mtp", {name[4:]: x for name, x in head.items()})
  return packs.write_folder(root / "m", trunk | (head if place == "inside" else {}))


@pytest.mark.parametrize("form", FOLDED)
@pytest.mark.parametrize("place", ["inside", "shard", "sidecar", "sibling", "gguf"])
def test_the_published_means_tell_each_form_in_every_layout(place, form, tmp_path):
  means = real_means(FOLDED[form])
  if place == "gguf":
    head = with_means(packs.gguf_head(), dict(zip(GGUF_NAMES, means.values(), strict=True)))
    packs.write_gguf_file(tmp_path / "mtp-m.gguf", head)
    model = packs.write_gguf_file(tmp_path / "m.gguf", packs.gguf_tensors())
  else:
    head = with_means(packs.head_tensors(), means)
    model = write_model(tmp_path, place, head if place == "shard" else as_mlx(head))
  checkpoint = Checkpoint(model)
  loaded = {name: x for name, x in values(checkpoint).items() if name.startswith("mtp.")}
  assert checkpoint.norms[1] == form
  assert_same(loaded, with_means(loaded, RAW_MEANS))


def judged(means, usual=None):
  """The parts that are taken to be folded."""
  paths = {
    path: next(part for part in RAW_MEANS if ".".join(path).endswith(f".{part}.weight"))
    for path in norms.paths_of_norms(param_shapes(CONFIG))
    if path[0] == "mtp"
  }
  matrices = {p: Matrix.of(np.full(4, means[part], "f4"), 1, 4) for p, part in paths.items()}
  return {paths[path] for path in head_norms.folded(matrices, None, usual)}


@pytest.mark.parametrize("usual", [None, *FOLDED])
@pytest.mark.parametrize(
  "folded",
  [
    ["pre_fc_norm_embedding"],
    ["pre_fc_norm_embedding", "pre_fc_norm_hidden"],
    ["hyper_connection_mixer.hc_norm"],
    [part for part in RAW_MEANS if "mixer" not in part],
  ],
)
def test_norms_are_judged_one_by_one_whatever_the_layout(folded, usual):
  assert judged(real_means(folded), usual) == set(folded)


@pytest.mark.parametrize("usual", [None, *FOLDED])
def test_a_converter_that_folded_only_the_norms_with_low_means(usual):
  raw = RAW_MEANS | {"mlp_hyper_connection.hc_norm": 0.1, "q_layernorm": 0, "k_layernorm": 0}
  low = {part for part, mean in raw.items() if mean < 0.5}
  assert judged({part: mean + (part in low) for part, mean in raw.items()}, usual) == low


def test_the_layout_settles_only_what_the_means_leave_open():
  for usual, folded in FOLDED.items():
    assert judged(dict.fromkeys(RAW_MEANS, 0.6) | {"pre_fc_norm_hidden": 1.5}, usual) == set(folded)
    assert judged(dict.fromkeys(RAW_MEANS, 1.0), usual) == set(RAW_MEANS)
    assert not judged(dict.fromkeys(RAW_MEANS, 0.15), usual)
  with pytest.raises(FnxError, match="may or may not have 1 added"):
    judged(real_means(["q_norm"]))  # the norms with unknown means have no one lead to follow


def cut_off(path):
  path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
  ("place", "change", "damage", "cause"),
  [
    (
      "inside",
      lambda head: as_mlx(with_means(head, dict.fromkeys(RAW_MEANS, 0.6))),
      None,
      "--draft_norms",
    ),
    (
      "inside",
      lambda head: {n: x for n, x in head.items() if "q_proj" not in n},
      None,
      "is missing",
    ),
    ("sibling", lambda head: {n: x[..., 1:] for n, x in head.items()}, None, "has shape"),
    ("sibling", lambda head: {n: x * np.nan for n, x in head.items()}, None, "not finite"),
    ("sidecar", lambda head: head | {"mtp.x.qweight": np.ones(1, "i4")}, None, "GPTQ"),
    ("sidecar", dict, lambda model: cut_off(model / "mtp.safetensors"), "cut off"),
    ("shard", dict, lambda model: (model / "b.safetensors").unlink(), "is missing"),
  ],
)
def test_a_bad_head_is_left_out_with_a_warning_unless_it_was_named(
  place, change, damage, cause, tmp_path, caplog
):
  model = write_model(tmp_path, place, change(packs.head_tensors()))
  if damage:
    damage(model)
  expected = packs.published_tensors(head=False)
  assert_same(values(model, draft_head=False), expected)
  assert not caplog.text
  assert_same(values(model), expected)
  assert "draft head" in caplog.text and cause in caplog.text
  with pytest.raises(FnxError, match=f"cannot be used: .*{cause}"):
    Checkpoint(model, draft_head=tmp_path / "m-mtp" if place == "sibling" else model)


def test_the_flag_settles_a_head_in_doubt(tmp_path):
  head = with_means(packs.head_tensors(), dict.fromkeys(RAW_MEANS, 0.6))
  model = write_model(tmp_path, "inside", as_mlx(head))
  assert_same(values(model, draft_norms="raw"), packs.published_tensors() | head)


def test_a_gguf_head_of_an_unknown_type_does_not_stop_the_trunk_in_its_file(tmp_path, caplog):
  keys = {"qwen4exp.block_count": 3, "qwen4exp.nextn_predict_layers": 1}
  model = packs.write_gguf_file(tmp_path / "m.gguf", packs.gguf_tensors() | packs.gguf_head(), keys)
  whole = values(model)
  assert "mtp.fc_hidden.weight" in whole
  packs.retype(model, "blk.2.ffn_up_exps.weight", 41)
  assert_same(values(model), {name: x for name, x in whole.items() if "mtp." not in name})
  assert "Q1_0" in caplog.text


@pytest.mark.parametrize("folder", ["MTP", "Q8_0/MTP", "."])
def test_a_gguf_head_is_found_near_the_folder_of_a_quantisation(folder, tmp_path):
  packs.write_gguf_file(tmp_path / "Q8_0/m-q8_0.gguf", packs.gguf_tensors())
  packs.write_gguf_file(tmp_path / folder / "mtp-m.gguf", packs.gguf_head())
  for source in (tmp_path / "Q8_0", tmp_path):
    assert Checkpoint(source).config.mtp_num_hidden_layers


def test_a_gguf_heads_own_mixer_wins_over_a_copy_of_the_trunks_in_either_order(tmp_path):
  model = packs.write_gguf_file(tmp_path / "m.gguf", packs.gguf_tensors())
  head = packs.gguf_head()
  copies = {name: x for name, x in packs.gguf_tensors().items() if name.startswith("output")}
  expected = values(model, draft_head=packs.write_gguf_file(tmp_path / "own.gguf", head))
  for tensors in (head | copies, copies | head):
    named = packs.write_gguf_file(tmp_path / "both.gguf", tensors)
    assert_same(values(model, draft_head=named), expected)


def test_a_whole_head_beside_a_pruned_trunk_drafts_as_it_did(tmp_path):
  tensors = packs.published_tensors()
  whole = read(packs.write_folder(tmp_path / "whole", tensors))
  for name, x in tensors.items():
    if name.startswith("model.") and (".experts." in name or ".mlp.gate." in name):
      tensors[name] = x[:3]
  config = dataclasses.replace(CONFIG, num_experts=3).to_dict()
  pruned = read(packs.write_folder(tmp_path / "pruned", tensors, **config))
  assert_values(pruned, tensors)
  save(pruned, tmp_path / "saved")
  assert read(tmp_path / "saved").config == pruned.config

  def program(weights):
    model = FlashNext(weights.config, exact=False)
    inputs = initial_draft_state(model, 1, 4), np.ones((1, 1, 2, 160), "f4"), np.ones((1, 1), "i4")
    used = {name: weights.params[name] for name in ("mtp", "embed_tokens", "lm_head")}
    return (
      jax.jit(lambda *arguments: forward_draft(model, *arguments)).lower(used, *inputs).as_text()
    )

  assert program(pruned) == program(whole)


def test_a_model_tuned_without_a_head_judges_one_that_is_found_later(tmp_path):
  base = Checkpoint(write_model(tmp_path, "nowhere", {}))
  options = dict(zip(("norms", "draft_norms"), base.norms, strict=True))
  changed = {"lm_head.weight": packs.published_tensors()["lm_head.weight"]}
  tuned.write(tmp_path / "tuned", base.found, str(tmp_path / "m"), options, changed, [])
  write_model(tmp_path, "sibling", with_means(packs.head_tensors(), real_means(RAW_MEANS)))
  assert Checkpoint(tmp_path / "tuned").norms == ("raw", "folded")
