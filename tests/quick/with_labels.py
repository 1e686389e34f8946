"""Runs the module named first, and fails if it saves a plot that lacks a title or a label."""

import runpy
import sys

from matplotlib.figure import Figure

_save = Figure.savefig


def save_if_labelled(figure, *args, **options):
  for axes in figure.axes:
    if axes.get_label() != "<colorbar>":
      on_one_scale = axes.get_shared_y_axes().get_siblings(axes)
      assert axes.get_title() and axes.get_xlabel(), "a panel lacks its title or its x label"
      assert any(each.get_ylabel() for each in on_one_scale), f"{axes.get_title()}: no y label"
  _save(figure, *args, **options)


if __name__ == "__main__":
  Figure.savefig = save_if_labelled
  runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
