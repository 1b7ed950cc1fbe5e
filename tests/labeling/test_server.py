"""The page's requests, and who may make them."""

import io
import shutil
import time

import pytest
from PIL import Image

from fullmatch_jax.labeling import server
from fullmatch_jax.labeling.session import Options, Session
from tests.fitting.shared import SMALL, read_csv
from tests.helpers import class_of


class Client:
    def __init__(self, photos, classes=()):
        self.table = photos / "labels.csv"
        options = Options(
            photos,
            self.table,
            photos.parent / "run",
            classes,
            SMALL["backbone"],
            {"image_size": 8},
        )
        (session := Session(options)).start()
        self.http = server.create_app(session, "token", ["ticket"]).test_client()

    def settled(self):
        deadline = time.monotonic() + 120
        while True:
            state = self.http.get("/token/state").json["state"]
            if state["phase"] in ("failed", "finished") or (
                state["phase"] == "labeling" and state["is_current"]
            ):
                return state
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def post(self, path, status=200, **body):
        response = self.http.post(f"/token/{path}", json=body)
        assert response.status_code == status, response.text
        return response.json

    def label(self, image, name=None, is_random=False, status=200):
        body = {"images": {image["id"]: image.get("label")}, "is_random": is_random}
        return self.post(
            "label", status, name=name or "abc"[class_of(image["name"])], **body
        )

    def stored(self):
        return {
            x["path"].removeprefix("./"): x["label"]
            for x in read_csv(self.table)
            if x["label"]
        }


def test_only_this_machines_page_with_the_token_gets_in(loose_photos):
    client = Client(loose_photos)
    image, http = client.settled()["suggested"][0], client.http
    body = {"images": {image["id"]: None}, "name": "a", "is_random": False}
    for path in (
        "/",
        "/state",
        "/tokeé/state",
        "/toke/",
        "/static/page.js",
        f"/x/image/full/{image['id']}",
    ):
        assert http.get(path).status_code == 403
    for headers in (
        {"Host": "localhost.example.com"},
        {"Host": "example.com", "Origin": "http://example.com"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
    ):
        assert http.get("/token/state", headers=headers).status_code == 403
        assert http.post("/token/label", json=body, headers=headers).status_code == 403
    assert http.post("/token/label", data=body).status_code == 415
    assert http.post("/token/label", json=body | {"name": 1}).status_code == 400
    assert not client.table.exists()

    tunnel = {"Host": "localhost:9999", "Origin": "http://localhost:9999"}
    assert http.post("/token/label", json=body, headers=tunnel).status_code == 200
    assert [http.get("/ticket/").status_code for _ in range(2)] == [302, 403]
    assert (
        "default-src 'self'" in http.get("/token/").headers["Content-Security-Policy"]
    )


def test_only_listed_images_are_served_upright_and_without_metadata(loose_photos):
    exif = Image.Exif()
    exif.update({274: 6, 315: "private"})
    Image.new("RGB", (600, 300), "red").save(
        loose_photos / "99.jpg", exif=exif, comment="private"
    )
    (loose_photos / "labels.csv").write_text("path,label\n99.jpg,a\n")
    (client := Client(loose_photos)).settled()
    found = client.post("labeled", name="a")["images"]
    content = client.http.get(f"/token/image/small/{found[0]['id']}").data
    assert (
        Image.open(io.BytesIO(content)).size == (128, 256) and b"private" not in content
    )
    for path in (
        "image/full/0.png",
        "image/full/0",
        "image/full/..%2f0.png",
        "static/../server.py",
    ):
        assert client.http.get(f"/token/{path}").status_code == 404


def test_a_second_tab_and_a_stale_undo_overwrite_nothing(loose_photos):
    client = Client(loose_photos)
    image = client.settled()["suggested"][0]
    step = client.label(image, "Cat")["step"]
    assert "meanwhile" in client.label(image, "dog", status=409)["error"]
    correction = client.label(image | {"label": "Cat"}, "dog")["step"]
    client.post("undo", 409, step=step)
    assert client.stored() == {image["name"]: "dog"}
    client.post("undo", step=correction)
    client.label(other := client.settled()["suggested"][0], " cat ")
    client.label(client.settled()["suggested"][0], "unlabeled", status=409)
    assert client.stored() == {image["name"]: "Cat", other["name"]: "Cat"}


def test_a_merge_keeps_the_keys_and_is_undone_whole(loose_photos):
    shutil.copy(loose_photos / "0.png", loose_photos / "0.copy.png")
    rows = "0.png,a,\n0.copy.png,a,\n1.png,b,\n2.png,c,\n3.png,a,val\n"
    (loose_photos / "labels.csv").write_text(f"path,label,split\n{rows}")
    client = Client(loose_photos, ["z", "C"])
    names, before = [x["name"] for x in client.settled()["classes"]], client.stored()
    assert names == ["z", "c", "a", "b"]
    merged = client.post("rename", old="a", name="B")
    assert [
        [x["name"], x["learned"], x["held_out"]] for x in merged["state"]["classes"]
    ] == [
        ["z", 0, 0],
        ["c", 1, 0],
        ["b", 3, 1],
    ]
    state = client.post("undo", step=merged["step"])["state"]
    assert client.stored() == before and [x["name"] for x in state["classes"]] == names

    # Both copies of an image change together, or `fit` would refuse them.
    client.label(client.post("labeled", name="a")["images"][-1], "z")
    assert client.stored() == before | {"0.png": "z", "0.copy.png": "z"}


def test_the_estimate_counts_random_images_alone(loose_photos):
    client = Client(loose_photos)
    for _ in range(12):
        client.label(client.settled()["suggested"][0])
    assert client.settled()["estimate"] is None
    drawn = client.settled()["random"]
    for image in drawn[:8]:
        client.label(image, is_random=True)
    client.label(drawn[8], "abc"[class_of(drawn[8]["name"]) - 1], is_random=True)
    client.label(drawn[9], "never seen", is_random=True)
    state = client.settled()
    assert [x["split"] for x in read_csv(client.table)[12:]] == ["val"] * 9 + [""]
    assert state["estimate"]["count"] == 9 > state["estimate"]["right"] >= 5
    assert "never seen" in state["estimate"]["absent"]
    client.post("finish")
    assert client.settled()["result"]["scored_on"] == "validation"


def test_the_random_photos_do_not_depend_on_what_was_suggested(loose_photos):
    client = Client(loose_photos)
    drawn = [x["id"] for x in client.settled()["random"]]
    while suggested := client.settled()["suggested"]:
        grid = client.post("alike", image=suggested[0]["id"])["images"]
        images, name = {x["id"]: None for x in grid[:9]}, str(class_of(grid[0]["name"]))
        client.post("label", images=images, name=name, is_random=False)
    assert [x["id"] for x in client.settled()["random"]] == drawn
    assert len(drawn) == 12 and 40 < len(client.stored()) <= 48


def test_undo_leaves_no_row_and_no_class(loose_photos):
    client = Client(loose_photos)
    step = client.label(client.settled()["suggested"][0], "typo")["step"]
    assert not client.post("undo", step=step)["state"]["classes"]
    assert client.table.read_text() == "path,label\n"


def test_held_out_rows_stay_so_and_are_never_offered(loose_photos):
    blank = "".join(f"{i}.png,,test\n" for i in range(10, 60))
    rows = f"path,label,split\n0.png,a,\n1.png,b,\n2.png,a,test\n{blank}"
    (loose_photos / "labels.csv").write_text(rows)
    client = Client(loose_photos)
    state = client.settled()
    assert all(
        len(x["name"]) == len("3.png") for x in state["suggested"] + state["random"]
    )
    client.label(client.post("labeled", name="a")["images"][0], "c")
    assert list(read_csv(client.table)[2].values()) == ["2.png", "c", "test"]
    assert "Every photo of 'c' is held out" in client.post("finish", 409)["error"]


def test_subfolders_become_labels_only_when_the_user_agrees(loose_photos):
    client = Client(loose_photos.parent / "classes" / "train")
    state = client.settled()
    assert dict(state["folders"]) == {"plain": 4, "rows": 4, "columns": 4}
    assert not state["classes"] and not client.table.exists()
    client.post("adopt")
    assert all(x.startswith(f"{y}/") for x, y in client.stored().items())
    assert len(client.stored()) == 12 and client.settled()["suggested"][0]["guess"]


def test_photos_outside_the_sample_are_read_once_they_have_a_label(
    loose_photos, monkeypatch
):
    monkeypatch.setattr("fullmatch_jax.labeling.catalog.sample", lambda x: x[:5])
    client = Client(loose_photos)
    state = client.settled()
    assert len(state["random"] + state["suggested"]) == 5
    client.table.write_text("path,label\n58.png,b\n59.png,c\n")
    assert {x["guess"] for x in client.settled()["suggested"]} <= {"b", "c"}


@pytest.mark.parametrize("content", [None, b"no image"])
def test_a_failure_says_why_and_can_be_tried_again(loose_photos, tmp_path, content):
    (folder := tmp_path / "empty").mkdir()
    if content:
        (folder / "broken.png").write_bytes(content)
    client = Client(folder)
    assert "no image" in client.settled()["fault"]
    shutil.copytree(loose_photos, folder, dirs_exist_ok=True)
    client.post("resume")
    assert client.settled()["suggested"]
