"""The page's server. Only a browser on this machine with the printed link gets in."""

import logging
import os
import secrets
import sys
import threading
import urllib.parse
import webbrowser
from collections.abc import Callable
from typing import Any, NoReturn

import flask
import waitress.server
from werkzeug.exceptions import HTTPException

from fullmatch_jax import terminal
from fullmatch_jax.errors import InputError
from fullmatch_jax.labeling.catalog import Catalog
from fullmatch_jax.labeling.editor import Editor
from fullmatch_jax.labeling.session import Options, Session

_ADDRESS = "127.0.0.1"
# With any port, since an SSH tunnel's may differ from ours.
_HOSTS = (_ADDRESS, "localhost", "::1")
_SIDES = {"small": 256, "large": 1024, "full": 4096}
_MAX_REQUEST_BYTES = 2**20
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _label(editor: Editor, catalog: Catalog) -> str:
    seen, name = _field("images", dict), _field("name", str)
    return editor.label(catalog, seen, name, _field("is_random", bool))


_EDITS: dict[str, Callable[[Editor, Catalog], str | None]] = {
    "label": _label,
    "skip": lambda editor, _: editor.skip([_field("image", str)]),
    "undo": lambda editor, _: editor.undo(_field("step", str)),
    "add": lambda editor, _: editor.add_class(_field("name", str)),
    "rename": lambda editor, _: editor.rename(_field("old", str), _field("name", str)),
    "adopt": lambda editor, catalog: editor.adopt(catalog.folder_labels),
    "restore": lambda editor, _: editor.restore(),
    "accept": lambda editor, _: editor.accept_edit(),
}


def serve(options: Options, port: int, open_browser: bool) -> NoReturn:
    """Prints the link, and serves until Ctrl-C ends the process. Port 0 is any."""
    session, token = Session(options), secrets.token_urlsafe(24)
    # Other users can read a browser's command line, so its link works only once.
    tickets = [secrets.token_urlsafe(24)] if open_browser and _has_screen() else []
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A grid fills it.
    try:
        server: Any = waitress.server.create_server(
            create_app(session, token, tickets),
            host=_ADDRESS,
            port=port,
            threads=8,
            max_request_body_size=_MAX_REQUEST_BYTES,
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot listen on port {port}: {error}. Choose another --port."
        ) from error
    site = f"http://{_ADDRESS}:{server.effective_port}"
    print(f"Open {site}/{token}/")
    print(
        terminal.printable(f"Labels are saved in {options.labels}. Ctrl-C stops."),
        flush=True,
    )
    session.start()
    for ticket in tickets:
        threading.Thread(
            target=webbrowser.open, args=[f"{site}/{ticket}/"], daemon=True
        ).start()
    server.run()
    # Python's own shutdown would abort if the worker is inside JAX. Requests have
    # ended by now, and the worker writes each file whole or not at all.
    sys.stdout.flush()
    os._exit(0)


def create_app(session: Session, token: str, tickets: list[str]) -> flask.Flask:
    """Each address starts with the token, since a cookie would go to every port."""
    app, root = flask.Flask(__name__, static_url_path=f"/{token}/static"), f"/{token}"

    @app.before_request
    def admit() -> Any:
        request = flask.request
        if urllib.parse.urlsplit(request.host_url).hostname not in _HOSTS:
            flask.abort(403, "Open this page as 127.0.0.1 or localhost.")
        if request.origin not in (None, request.host_url.rstrip("/")):
            flask.abort(403, "Other sites may not use this page.")
        given = request.path.split("/")[1].encode()
        if any(secrets.compare_digest(given, x.encode()) for x in tickets):
            tickets.clear()
            return flask.redirect(f"{root}/")
        if not secrets.compare_digest(given, token.encode()):
            flask.abort(403, "Open the link that fullmatch label printed last.")
        return None

    @app.after_request
    def protect(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> Any:
        return (
            error.description,
            error.code,
            {"Content-Type": "text/plain; charset=utf-8"},
        )

    @app.errorhandler(InputError)
    @app.errorhandler(OSError)
    def explain(error: Exception) -> Any:
        return {"error": str(error), "state": session.state()}, 409

    @app.get(f"{root}/")
    def page() -> Any:
        return app.send_static_file("index.html")

    @app.get(f"{root}/state")
    def state() -> Any:
        return {"state": session.state()}

    @app.get(f"{root}/image/<any({', '.join(_SIDES)}):size>/<image_id>")
    def image(size: str, image_id: str) -> Any:
        try:
            content = session.catalog.render(image_id, _SIDES[size])
        except InputError:
            flask.abort(404, "There is no such image, or its file cannot be read.")
        headers = {
            "Content-Type": "image/jpeg",
            "Cache-Control": "private, max-age=3600",
        }
        return content, headers

    @app.post(f"{root}/alike")
    def alike() -> Any:
        return {"images": session.alike(_field("image", str))}

    @app.post(f"{root}/labeled")
    def labeled() -> Any:
        return {"images": session.labeled(_field("name", str))}

    @app.post(f"{root}/<any({', '.join(_EDITS)}):name>")
    def edit(name: str) -> Any:
        step = session.edit(_EDITS[name], _field("showing", str | None))
        return {"step": step} | state()

    @app.post(f"{root}/finish")
    def finish() -> Any:
        session.finish()
        return state()

    @app.post(f"{root}/resume")
    def resume() -> Any:
        session.resume()
        return state()

    return app


def _field(name: str, kind: Any) -> Any:
    body = flask.request.get_json()
    if not isinstance(body, dict) or not isinstance(body.get(name), kind):
        flask.abort(400, f"The request needs a valid {name}.")
    return body.get(name)


def _has_screen() -> bool:
    """Without one, `webbrowser` would start a text browser in the terminal."""
    return sys.platform == "darwin" or bool(
        {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    )
