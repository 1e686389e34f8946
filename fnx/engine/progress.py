"""A progress bar that short work never shows."""

from tqdm import tqdm

_QUIET_S = 5


def token_bar(label: str, total: int, hidden: bool = False) -> tqdm:
  return tqdm(desc=label, total=total, unit="token", delay=_QUIET_S, leave=False, disable=hidden)
