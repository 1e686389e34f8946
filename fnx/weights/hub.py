"""A repository on the Hugging Face Hub, whose headers are read before anything large is fetched."""

import contextlib
import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from fnx.errors import FnxError, one_line
from fnx.ple import hotness
from fnx.storage.files import OpenFile
from fnx.storage.paths import user_path
from fnx.storage.remote import RemoteFile, RemotePath, read_each

_ID = re.compile(
  r"(?P<repo>\w[\w.-]*/[\w.-]+)(:(?P<tag>[\w.-]+))?"
  r"(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*)(?(tag)|(:(?P<late_tag>[\w.-]+))?))?"
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin")
_DOWNLOADS_AT_ONCE = 4


def is_id(name: str) -> bool:
  """`OWNER/REPO` is also how a mistyped path looks, so one that looks local stays at home."""
  if not (match := _ID.fullmatch(name)):
    return False
  if match["tag"] or match["revision"]:
    return True
  looks_local = name.endswith(_FILE_SUFFIXES) or Path(name).parent.exists()
  return not looks_local or _cache_of(name).is_dir()


def hint_for(name: str) -> str:
  """For a path that does not exist, and may have been meant for the Hub."""
  is_like_one = _ID.fullmatch(name) and not name.endswith(_FILE_SUFFIXES)
  return f"; for the Hub's repository of that name, write {name}@main" if is_like_one else ""


@contextlib.contextmanager
def visiting(name: str) -> Iterator[tuple[RemotePath, str | None]]:
  """The repository's root and the tag after any colon. Offline, errors inside say that too."""
  match: Any = _ID.fullmatch(name)
  repository = Repository(match["repo"], match["revision"] or "main")
  try:
    yield RemotePath(repository), match["tag"] or match["late_tag"]
  except FnxError as error:
    if not repository.offline:
      raise
    raise FnxError(f"{repository.offline}, and the cached copy will not do: {error}") from error


def download(files: Iterable[OpenFile]) -> None:
  """Fetches those that are on the Hub."""
  by_repository: dict[Any, list[RemoteFile]] = {}
  for file in dict.fromkeys(files):
    if isinstance(file, RemoteFile):
      by_repository.setdefault(file.server, []).append(file)
  for repository, remote in by_repository.items():
    repository.download_all(remote)


class Repository:
  """One commit's files. Without the Hub, they are those that the client's cache holds."""

  def __init__(self, repo_id: str, revision: str) -> None:
    self.repo_id = repo_id
    self.revision = revision
    self.offline: str | None = None  # why the Hub did not answer
    self._ref = _cache_of(repo_id) / "refs" / revision
    try:
      self.commit, names = self._ask_for_files()
    except _NoAnswer as error:
      self.offline = str(error)
      self.commit, names = self._cached_files()
    self.names = frozenset(names)
    self.cache = self._snapshot(self.commit)

  def __str__(self) -> str:
    return self.repo_id

  def read(self, name: str, start: int, size: int) -> tuple[bytes, int]:
    with self._client() as client:
      url = client.hf_hub_url(self.repo_id, name, revision=self.commit)
      span = {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
      headers = client.utils.build_hf_headers(headers=span)
      timeout = client.constants.HF_HUB_DOWNLOAD_TIMEOUT
      with client.utils.http_stream_backoff("GET", url, headers=headers, timeout=timeout) as reply:
        if reply.status_code == 416:  # no range fits an empty file
          return b"", 0
        client.utils.hf_raise_for_status(reply)
        if reply.status_code != 206:  # the body, which is left unread, is the whole file
          raise FnxError(
            f"{client.constants.ENDPOINT} serves no byte ranges of {self.repo_id}/{name};"
            " fetch the files with `hf download` first"
          )
        return reply.read(), int(reply.headers["Content-Range"].rpartition("/")[2])

  def download(self, name: str) -> Path:
    if not (self.cache / name).is_file():
      with self._client() as client:
        client.hf_hub_download(self.repo_id, name, revision=self.commit)
    return self.cache / name

  def download_all(self, files: list[RemoteFile]) -> None:
    if lacking := [file for file in files if not (self.cache / file.name).is_file()]:
      self._check_room(lacking)
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:  # the client shows the progress
      list(pool.map(RemoteFile.download, files))
    if hotness.FILE in self.names:
      self.download(hotness.FILE)
    self._remember_commit()

  def _check_room(self, files: list[RemoteFile]) -> None:
    self.cache.mkdir(parents=True, exist_ok=True)
    needed = sum(file.size for file in files)
    room = shutil.disk_usage(self.cache).free
    if needed > room and any(_cache_of(self.repo_id).glob("blobs/*")):
      needed -= sum(read_each(self._reusable_bytes, files, "looking in the cache"))
    if needed > room:
      raise FnxError(
        f"{self.repo_id} needs {needed / 1e9:.1f} GB in {_cache_of(self.repo_id).parent}, which"
        f" has room for {room / 1e9:.1f} GB; HF_HUB_CACHE names another folder"
      )

  def _reusable_bytes(self, file: RemoteFile) -> int:
    """The cache names a file after its content, so another commit's copy of it will do."""
    with self._client() as client:
      url = client.hf_hub_url(self.repo_id, file.name, revision=self.commit)
      etag = client.get_hf_file_metadata(url).etag
    blob = _cache_of(self.repo_id) / "blobs" / str(etag)
    return file.size * blob.is_file()

  def _remember_commit(self) -> None:
    """For offline runs. The client does so only for downloads that are not pinned to a commit."""
    if self.revision != self.commit and self._remembered_commit() != self.commit:
      with contextlib.suppress(OSError):  # the cache may be read-only
        self._ref.parent.mkdir(parents=True, exist_ok=True)
        self._ref.write_text(self.commit)

  def _remembered_commit(self) -> str:
    return self._ref.read_text().strip() if self._ref.is_file() else self.revision

  def _snapshot(self, commit: str) -> Path:
    return (_cache_of(self.repo_id) / "snapshots" / commit).resolve()

  def _ask_for_files(self) -> tuple[str, list[str]]:
    with self._client() as client:
      timeout = client.constants.HF_HUB_ETAG_TIMEOUT
      api = client.HfApi()
      info = api.model_info(self.repo_id, revision=self.revision, timeout=timeout)
      names = [file.rfilename for file in info.siblings or ()]
      if not re.fullmatch(r"\w+", info.sha or ""):
        raise FnxError(f"the Hub names no commit for {self.repo_id}")
      names = names or api.list_repo_files(self.repo_id, revision=info.sha)
    # The names become paths in the cache, which they must not leave.
    return info.sha, [name for name in names if not {"/", ".."} & {*PurePosixPath(name).parts}]

  def _cached_files(self) -> tuple[str, list[str]]:
    commit = self._remembered_commit()
    folder = self._snapshot(commit)
    if not folder.is_dir():
      raise FnxError(
        f"{self.offline}, and {self.repo_id}@{self.revision} is neither in its cache nor a folder"
      )
    return commit, [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]

  @contextlib.contextmanager
  def _client(self) -> Iterator[Any]:
    import huggingface_hub.utils  # slow to import, and not needed for a folder

    try:
      yield huggingface_hub
    except FnxError:
      raise
    except Exception as error:  # the Hub's own errors and its HTTP client's share no base
      raise self._explained(error) from error

  def _explained(self, error: Exception) -> FnxError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
      return FnxError(
        f"{self.repo_id} is gated: ask for access on its page on the Hub, then run `hf auth login`"
      )
    if isinstance(error, errors.RepositoryNotFoundError):
      return FnxError(
        f"{self.repo_id} does not exist as a folder, and was not found on the Hub; if it is"
        " private, run `hf auth login`"
      )
    if isinstance(error, errors.RevisionNotFoundError):
      return FnxError(f"revision {self.revision} of {self.repo_id} was not found on the Hub")
    if isinstance(error, errors.OfflineModeIsEnabled):
      return _NoAnswer("the Hub is offline because HF_HUB_OFFLINE is set")
    if isinstance(error, errors.HfHubHTTPError):
      is_down = error.response.status_code >= 500 or error.response.status_code == 429
      kind = _NoAnswer if is_down else FnxError
      return kind(f"the Hub did not serve {self.repo_id}: {one_line(error)}")
    if isinstance(error, OSError) and error.errno:
      place = _cache_of(self.repo_id)
      return FnxError(f"{self.repo_id} could not be downloaded to {place}: {one_line(error)}")
    return _NoAnswer(f"the Hub cannot be reached, as if offline ({one_line(error)})")


class _NoAnswer(FnxError):
  """The cache may stand in for the Hub."""


def _cache_of(repo_id: str) -> Path:
  from huggingface_hub import constants

  return user_path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"
