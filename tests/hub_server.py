"""A stand-in for the Hugging Face Hub on the loopback address, for the real client to talk to."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit


class Hub(http.server.ThreadingHTTPServer):
  request_queue_size = 64  # past it, a connection waits a second to try again

  def __init__(self):
    super().__init__(("127.0.0.1", 0), _Handler)
    self.url = f"http://127.0.0.1:{self.server_port}"
    self.revisions = {}  # by repository, then by name or commit: the commit and its files
    self.gated = set()
    self.serves_ranges = True
    self.requests = []
    self.downloads = []  # the names of the files that were sent whole
    self.range_bytes = 0

  def publish(self, repo, folder, *names):
    """Makes the folder's files a commit, which `names` point to, or else main."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    commit = hashlib.sha1(b"".join(files.values())).hexdigest()
    for name in (commit, *(names or ["main"])):
      self.revisions.setdefault(repo, {})[name] = commit, files
    return commit

  @contextlib.contextmanager
  def running(self):
    threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
    try:
      yield self
    finally:
      self.stop()

  def stop(self):
    self.shutdown()
    self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
  def do_GET(self):
    path = urlsplit(self.path).path
    self.server.requests.append(path)
    info = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/([^/]+)", path)
    file = re.fullmatch(r"/([^/]+/[^/]+)/(resolve|storage)/([^/]+)/(.+)", path)
    if not (info or file) or (repo := (info or file)[1]) not in self.server.revisions:
      return self.reply(401, {"X-Error-Code": "RepoNotFound"})
    revision = unquote(info[2] if info else file[3])
    if revision not in self.server.revisions[repo]:
      return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
    commit, files = self.server.revisions[repo][revision]
    if info:
      siblings = [{"rfilename": name} for name in files]
      return self.reply(
        200, {}, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
      )
    if repo in self.server.gated:  # as on the Hub, its list of files is public
      return self.reply(401, {"X-Error-Code": "GatedRepo"})
    name = unquote(file[4])
    if file[2] == "resolve" and not name.endswith(".json"):  # large files are served elsewhere
      return self.reply(302, {"Location": path.replace("/resolve/", "/storage/")})
    return self.send_file(name, files[name], commit)

  do_HEAD = do_GET

  def send_file(self, name, content, commit):
    headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
    span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
    if not (span and self.server.serves_ranges):
      self.server.downloads += [name] * (self.command == "GET")
      return self.reply(200, headers, content)
    start = int(span[1])
    part = content[start : int(span[2]) + 1]
    self.server.range_bytes += len(part)
    headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
    return self.reply(206 if part else 416, headers, part)

  def reply(self, status, headers, body=b""):
    self.send_response(status)
    for name, value in {**headers, "Content-Length": len(body)}.items():
      self.send_header(name, value)
    self.end_headers()
    if self.command == "GET":
      with contextlib.suppress(ConnectionError):  # a client may leave a body unread
        self.wfile.write(body)

  def log_message(self, *_):
    pass
