"""The Hub, through its real client and a server on the loopback address."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants

import fnx
from fnx import FnxError
from fnx.cli import main
from fnx.weights import Checkpoint, read, read_table, save
from tests import gguf_packs
from tests import stored_packs as packs
from tests.hub_server import Hub
from tests.quantised_packs import assert_values
from tests.stored_packs import assert_same, values
from tests.support import assert_same_bits

SHARDS = ["model-1.safetensors", "model-2.safetensors", "model-mtp.safetensors"]
INDEX = "model.safetensors.index.json"
PARTS = [f"UD-Q4_K_XL/M-UD-Q4_K_XL-0000{i}-of-00003.gguf" for i in (1, 2, 3)]
HEAD = "MTP/mtp-M-shared-Q8_0.gguf"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
  root = tmp_path_factory.mktemp("repositories")
  trunk = packs.published_tensors(head=False)
  table = {name: trunk.pop(name) for name in list(trunk) if "ple_embedding" in name}
  packs.write_index(
    root / "st", dict(zip(SHARDS, (trunk, table, packs.head_tensors()), strict=True))
  )
  packs.write_folder(root / "st/4bit", table)
  packs.write_folder(root / "st", table, "consolidated.safetensors")

  tensors = packs.gguf_tensors()
  split = {"split_max_tensors": 40, "small_first_shard": True}
  packs.write_gguf_file(root / "gguf/UD-Q4_K_XL/M-UD-Q4_K_XL.gguf", tensors, **split)
  packs.write_gguf_file(root / "gguf/M-Q8_0.gguf", tensors, quantised=["_exps"])
  packs.write_gguf_file(root / "gguf" / HEAD, packs.gguf_head())
  for decoy in ("MTP/mtp-M-BF16.gguf", "mmproj-Q8_0.gguf", "M-UD-Q8_0.gguf"):
    (root / "gguf" / decoy).write_bytes(b"not to be read")
  return root


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
  with Hub().running() as server:
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    server.publish("owner/st", folders / "st")
    server.publish("owner/gguf", folders / "gguf")
    yield server


def large(names):
  return sorted(name for name in names if not name.endswith(".json"))


def printed(capsys, *arguments):
  main([*arguments, "--json"])
  return json.loads(capsys.readouterr().out) | {"path": None}


@pytest.mark.parametrize("source", ["owner/st", "owner/gguf:Q8_0"])
def test_downloaded_experts_can_be_mapped(hub, source):
  both = [read(source, weights=choice) for choice in ("mapped", "resident")]
  stacks = [weights.params["layers_0"]["mlp"]["experts"]["down_proj"] for weights in both]
  x = np.ones((2, stacks[0].shape[2]), np.float32)
  assert_same_bits(*(fnx.ops.expert_matmul(x, np.arange(2), stack) for stack in stacks))


def test_only_the_shards_of_the_index_are_fetched_and_only_once(hub):
  assert_values(read("owner/st"), packs.published_tensors())
  assert sorted(hub.downloads) == ["config.json", *SHARDS, INDEX]
  hub.requests.clear()
  assert_values(read("owner/st"), packs.published_tensors())
  assert hub.requests == ["/api/models/owner/st/revision/main"]


def test_what_a_run_leaves_out_is_not_fetched(hub):
  read_table("owner/st")
  assert large(hub.downloads) == [SHARDS[1]]
  read("owner/st", draft_head=False)
  assert large(hub.downloads) == SHARDS[:2]


@pytest.mark.parametrize(
  ("tag", "files"),
  [("ud-q4_k_xl", PARTS), ("Q4_K_XL@main", PARTS), ("q8_0", ["M-Q8_0.gguf"])],
)
def test_a_tag_in_any_case_fetches_its_files_and_one_head(tag, files, hub, folders):
  ours = values(f"owner/gguf:{tag}")
  assert sorted(hub.downloads) == sorted([*files, HEAD]) and "mtp.fc_hidden.weight" in ours
  assert_same(ours, values(folders / "gguf" / files[0]))


@pytest.mark.parametrize(
  ("name", "local"), [("owner/st", "st"), ("owner/gguf@main:UD-Q4_K_XL", "gguf/UD-Q4_K_XL")]
)
def test_inspect_plan_and_the_check_that_a_run_fits_read_only_headers(
  name, local, hub, folders, capsys
):
  size = sum(path.stat().st_size for path in (folders / local).iterdir())
  for command in (["inspect"], ["plan", "--context=64"]):
    expected = printed(capsys, *command, f"--model={folders / local}")
    assert printed(capsys, *command, f"--model={name}") == expected
  assert hub.range_bytes < size / 10
  with pytest.raises(FnxError, match="this run needs"):
    fnx.load(name, device_bytes=2**20)
  np.save("ids.npy", [1, 2])
  with pytest.raises(SystemExit):
    main(["generate", f"--model={name}", "--tokens=ids.npy", "--device_gib=0.01"])
  assert "this run needs" in capsys.readouterr().err and not large(hub.downloads)


def test_a_revision_pins_the_files_online_and_offline(hub, tmp_path, monkeypatch):
  old = packs.published_tensors()
  old["lm_head.weight"] = -old["lm_head.weight"]
  commit = hub.publish("owner/st", packs.write_folder(tmp_path / "old", old), "v1", "refs/pr/2")
  for is_offline in (False, True):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    for revision in (commit, "v1", "refs/pr/2"):
      assert_same(values(f"owner/st@{revision}"), old)
    assert_same(values("owner/st"), packs.published_tensors())


def test_a_branch_that_moves_after_the_opening_does_not_mix_commits(hub, tmp_path):
  checkpoint = Checkpoint("owner/st")
  hub.publish("owner/st", packs.write_folder(tmp_path / "new", packs.head_tensors()))
  assert_same(values(checkpoint), packs.published_tensors())


def test_a_named_head_may_be_on_the_hub(hub, folders):
  model = folders / "gguf/M-Q8_0.gguf"
  assert_same(values(model, draft_head="owner/gguf:q8_0"), values(model))
  assert "mtp.fc_hidden.weight" in values(model, draft_head="owner/st")
  assert large(hub.downloads) == [HEAD, SHARDS[2]]


@pytest.mark.parametrize(
  ("name", "cause"),
  [
    ("owner/none", "owner/none does not exist as a folder, and was not found on the Hub"),
    ("owner/st@v9", "revision v9 of owner/st was not found"),
    ("owner/locked", "owner/locked is gated"),
    ("owner/locked-gguf:Q8_0", "owner/locked-gguf is gated"),
    ("owner/gguf:Q2_K", "no GGUF file for Q2_K; it has Q8_0, UD-Q4_K_XL, UD-Q8_0$"),
    ("owner/gguf", "several models; name one, by its ending as in owner/gguf:Q8_0"),
    ("owner/llama", "model_type is 'llama'"),
  ],
)
def test_a_refusal_names_its_cause_and_fetches_no_weights(name, cause, hub, folders, tmp_path):
  hub.publish("owner/llama", packs.write_folder(tmp_path / "llama", {}, model_type="llama"))
  hub.publish("owner/locked", folders / "st")
  hub.publish("owner/locked-gguf", folders / "gguf")
  hub.gated = {"owner/locked", "owner/locked-gguf"}
  with pytest.raises(FnxError, match=cause):
    read(name)
  assert not large(hub.downloads)


@pytest.mark.parametrize("is_chosen", [True, False])
def test_without_the_hub_the_cache_serves_or_the_error_says_offline(is_chosen, hub, monkeypatch):
  expected = values("owner/gguf:Q8_0")
  Checkpoint("owner/st")
  if is_chosen:
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
  else:
    hub.stop()
  assert_same(values("owner/gguf:Q8_0"), expected)
  for name in ("owner/gguf:UD-Q4_K_XL", "owner/st", "owner/other"):
    with pytest.raises(FnxError, match="HF_HUB_OFFLINE" if is_chosen else "cannot be reached"):
      read(name)


@pytest.mark.parametrize("name", ["models/flsh", "new/flash.gguf", "./owner/st", "~/st-x", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, hub, tmp_path):
  (tmp_path / "models").mkdir()
  with pytest.raises(FnxError, match="does not exist"):
    read(name)
  with pytest.raises(FnxError, match="does not exist"):
    Checkpoint(draft_head=name)
  assert not hub.requests


def test_an_owner_that_is_also_a_folder_takes_a_revision(hub, tmp_path):
  (tmp_path / "owner").mkdir()
  with pytest.raises(FnxError, match="write owner/st@main"):
    Checkpoint("owner/st")
  assert Checkpoint("owner/st@main").layout == "published"


def test_a_full_disk_and_a_server_without_ranges_are_named(hub, monkeypatch):
  usage = shutil.disk_usage(".")._replace(free=1000)
  monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
  with pytest.raises(FnxError, match=r"needs 0\.0 GB in .*HF_HUB_CACHE"):
    read("owner/gguf:Q8_0")
  assert not hub.downloads
  hub.serves_ranges = False
  with pytest.raises(FnxError, match="serves no byte ranges"):
    Checkpoint("owner/gguf:Q8_0")


def test_only_cached_files_that_the_download_reuses_count_as_room(hub, folders, monkeypatch):
  read("owner/gguf:Q8_0")
  hub.publish("owner/gguf", folders / "gguf", "next", "b" * 40)
  usage = shutil.disk_usage(".")._replace(free=1000)
  monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
  assert read("owner/gguf:Q8_0@next")
  with pytest.raises(FnxError, match="has room for"):
    read("owner/gguf:UD-Q4_K_XL")


def test_an_orbax_repository_is_planned_from_its_config_and_loads(hub, folders, tmp_path, capsys):
  save(read(folders / "st"), tmp_path / "orbax", layout="orbax")
  hub.publish("owner/orbax", tmp_path / "orbax")
  assert printed(capsys, "plan", "--model=owner/orbax", "--context=9")["fits"]
  assert not large(hub.downloads)
  assert_values(read("owner/orbax"), packs.published_tensors())


def test_a_model_of_two_shards_takes_its_head_from_another_repository(hub, tmp_path, capsys):
  for quant in ("IQ3_XXS", "Q2_0"):
    (folder := tmp_path / "gsq" / quant).mkdir(parents=True)
    gguf_packs.write(folder / f"M-GSQ-RCO-{quant}.gguf", gguf_packs.LOW_BIT_TYPES, table_apart=True)
    (tmp_path / "other/MTP").mkdir(parents=True, exist_ok=True)
    next(folder.glob("mtp-*")).rename(tmp_path / "other" / HEAD)
  hub.publish("lab/gsq", tmp_path / "gsq")
  hub.publish("lab/other", tmp_path / "other")
  for command in (["inspect"], ["plan", "--context=64"]):
    expected = printed(capsys, *command, f"--model={folder}", f"--draft_head={tmp_path}/other")
    assert printed(capsys, *command, "--model=lab/gsq:q2_0", "--draft_head=lab/other") == expected
  assert not hub.downloads
  ours = values("lab/gsq:Q2_0", draft_head="lab/other")
  assert "mtp.fc_hidden.weight" in ours and read_table("lab/gsq:Q2_0").stored
  assert_same(ours, values(folder, draft_head=tmp_path / "other" / HEAD))
  shards = [f"Q2_0/M-GSQ-RCO-Q2_0-0000{i}-of-00002.gguf" for i in (1, 2)]
  assert sorted(hub.downloads) == [HEAD, *shards]
