"""The docs' links lead somewhere, and what is made from the code is current."""

import json
import re
from pathlib import Path

import pytest
from absl import app

from tools import api_page, figures_page

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page: Path) -> str:
  return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
  """As GitHub makes them from the headings."""
  headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
  return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> list[str]:
  without_code = re.sub(r"`[^`]*`", "", prose(page))
  broken = []
  for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", without_code):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
      broken.append(link)
  return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
  assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
  page = tmp_path / "page.md"
  page.write_text(
    "# Will `it` fit?\n"
    "```sh\n# A comment\n[a](in_a_fence.md)\n```\n"
    "[b](#will-it-fit) [c](page.md#will-it-fit) [d](https://example.com) `[e](in_code.md)`\n"
    "[f](gone.md) [`g`](#a-comment)\n"
  )
  assert broken_links(page) == ["gone.md", "#a-comment"]


def test_the_readmes_ratios_are_those_of_the_measured_figures():
  def tables(name):
    return json.loads((ROOT / f"docs/results/{name}.json").read_text("utf-8"))["tables"]

  def rounded(row):
    return [f"{row[f'{key}_speed']:.1f}" for key in ("prefill", "decode")]

  ratios = re.findall(r"^\| (.+) \| ([\d.]+)x \| ([\d.]+)x \|$", prose(PAGES[0]), re.MULTILINE)
  assert len(ratios) > 4
  (_, *published), *sliced = ratios
  assert published == rounded(*tables("full_size")["ratios"])
  measured = {row["fnx"]: row for row in tables("speed")["ratios"]}
  for file, *given in sliced:
    row = measured["fnx-" + file.lower().replace("-rco ", "-").removesuffix("-q4_k_xl")]
    assert given == rounded(row)


def test_the_example_of_a_new_type_is_the_source_itself():
  page = (ROOT / "docs/adding-a-format.md").read_text("utf-8")
  formats = ROOT / "fnx/kernels/formats"
  source = "".join((formats / name).read_text() for name in ("gguf_types.py", "small_blocks.h"))
  examples = re.findall(r"^```\w+\n(.*?)^```", page, flags=re.DOTALL | re.MULTILINE)
  assert len(examples) == 3 and all(example in source for example in examples)


@pytest.mark.parametrize("maker", [api_page, figures_page], ids=lambda maker: maker.PAGE.name)
def test_a_made_page_is_current(maker):
  assert maker.PAGE.read_text("utf-8") == maker.page(), "run `make docs`"


@pytest.mark.parametrize("package", api_page.PACKAGES)
def test_each_public_name_has_a_docstring(package):
  public = api_page.public(package)
  assert [name for name, thing in public.items() if not api_page.summary(thing)] == []


def test_only_the_figures_name_a_machine():
  machine = re.compile(r"\b(Zen \d|Xeon|EPYC|Ice Lake|Sapphire Rapids)")
  assert [page.name for page in PAGES if machine.search(prose(page))] == ["figures.md"]


def test_a_runs_results_reach_the_figures_unless_it_was_quick(tmp_path):
  run, kept = tmp_path, tmp_path / "kept"
  kept.mkdir()
  machine = {"processor": "a chip", "cores": 4, "jax": "1.0", "backend": "cpu"}
  rows = [{"back_end": "cpu", "ms": 0.12345, "curve": [1, 2]}]
  results = {"experiment": "draws", "machine": machine, "quick": False, "model": None, "t": rows}
  results["flags"] = ["--out=run", "--repeats=2", "--models=/a/folder"]
  (run / "results.json").write_text(json.dumps(results | {"quick": True}))
  with pytest.raises(app.UsageError, match="--quick"):
    figures_page.keep(run, kept)
  (run / "results.json").write_text(json.dumps(results))
  figures_page.keep(run, kept)
  page = figures_page.page(kept)
  assert "## draws" in page and "a chip, on `cpu`; 4 cores; jax 1.0. With `--repeats=2`.*" in page
  assert page.endswith("| back end | ms |\n| --- | --- |\n| cpu | 0.123 |\n")
