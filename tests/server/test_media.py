"""Images by URL. Every host here is a mock on this machine, and so is the resolver."""

import asyncio
import io
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
from PIL import Image

from tests.support.engines import PICTURES, greedy, turn
from turnout.server.capacity import Capacity, Quota
from turnout.server.downloader import Downloader
from turnout.server.settings import ServerConfig


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths_requested.append(self.path)
        name, _, target = self.path[1:].partition("?")
        self.send_response(dict(to=302, loop=302, missing=404).get(name, 200))
        self.send_header("Location", target or self.path)
        if name == "declared":
            self.send_header("Content-Length", str(1 << 30))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(b"<html>Sign in</html>" if name == "html" else png(PICTURES[0]))
            while name in ("endless", "drip"):
                self.wfile.write(b"x" * (1 << 16 if name == "endless" else 1))
                time.sleep(0.01)

    def log_message(self, *_):
        pass


@contextmanager
def mock_site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as site:
        site.paths_requested = []
        site.host = f"127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture
def site():
    with mock_site() as site:
        yield site


def ask(server, *urls, text="What is it?"):
    parts = [dict(type="image_url", image_url=dict(url=url)) for url in urls]
    return server.chat([*parts, dict(type="text", text=text)], extra_body=dict(ignore_eos=True))


def fetch(allowed, *urls, **limits):
    downloader = Downloader(
        ServerConfig(served_model_name=["m"], allowed_media_domains=allowed, **limits)
    )
    return asyncio.run(downloader.fetch(urls, Quota(Capacity(1, max_bytes=1 << 30))))


def test_allowed_hosts_and_folders_give_the_image(server, llm, site, media_folder):
    PICTURES[0].save(media_folder / "ein bild.png")
    expected = llm.chat(turn("What is it?", PICTURES[:1]), greedy())[0].outputs[0].text
    for url in (f"http://{site.host}/to?/image", (media_folder / "ein bild.png").as_uri()):
        assert ask(server, url).choices[0].message.content == expected


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("html", "image 1: it is damaged, or is none of"),
        ("missing", "status 404"),
        ("loop", "more than 5 times"),
        ("declared", "over 1,048,576 bytes"),
        ("endless", "over 1,048,576 bytes"),
        ("to?file:///photo.png", "only http and https"),
    ],
)
def test_a_bad_download_is_the_requests_fault(server, site, path, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(server, f"http://{site.host}/{path}")


def test_files_outside_the_folder_are_refused(server, media_folder, tmp_path):
    outside = tmp_path / "private.png"
    PICTURES[0].save(outside)
    link = media_folder / "link.png"
    link.symlink_to(outside)
    for url in (
        outside.as_uri(),
        link.as_uri(),
        f"{media_folder.as_uri()}/../{tmp_path.name}/private.png",
    ):
        with pytest.raises(openai.BadRequestError, match="outside allowed_local_media_path"):
            ask(server, url)
    with pytest.raises(openai.BadRequestError, match="must start with data:"):
        ask(server, str(outside))


def test_pixels_are_limited_over_all_of_a_requests_images(server, media_folder):
    path = media_folder / "large.png"
    Image.new("1", (2000, 1500)).save(path)
    assert ask(server, path.as_uri()).usage.prompt_tokens > 48
    with pytest.raises(
        openai.BadRequestError, match="6,000,000 pixels, but max_request_pixels is 4,000,000"
    ):
        ask(server, path.as_uri(), path.as_uri())


def test_a_prompt_that_overflows_only_with_its_image_is_refused_with_the_counts(server, site):
    with pytest.raises(
        openai.BadRequestError, match="8196 tokens, 6 of them for images, but max_model_len is 8192"
    ):
        ask(server, f"http://{site.host}/image", text="x" * 8169)


def test_nothing_is_downloaded_by_default(site):
    with pytest.raises(ValueError, match="unless --allowed-media-domains is set"):
        fetch([], f"http://{site.host}/image")
    assert not site.paths_requested


def test_each_redirect_is_checked(site):
    with mock_site() as other:
        for url in (
            f"http://{site.host}/to?http://{other.host}/image",
            f"http://{site.host}@{other.host}/image",
        ):
            with pytest.raises(ValueError, match=f"{other.host} is not in --allowed-media-domains"):
                fetch([site.host], url)
        assert not other.paths_requested
        url = f"http://{site.host}/to?http://{other.host}/image"
        assert fetch([site.host, other.host], url) == [png(PICTURES[0])]


def test_redirects_can_be_turned_off(site):
    with pytest.raises(ValueError, match="answered with status 30"):
        fetch([site.host], f"http://{site.host}/to?/image", follow_media_redirects=False)
    assert "/image" not in site.paths_requested


def test_an_allowed_name_cannot_lead_to_this_machine(site, monkeypatch):
    addresses = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", site.server_address)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: addresses)
    url = f"http://Images.test:{site.server_port}/image"
    with pytest.raises(ValueError, match=r"images\.test is at a local address"):
        fetch(["images.test"], url)
    assert not site.paths_requested
    assert fetch(["images.test", "127.0.0.1"], url) == [png(PICTURES[0])]


def test_a_requests_downloads_share_the_limits_on_time_and_bytes(site):
    with pytest.raises(ValueError, match=r"took over 0\.3 s"):
        fetch([site.host], f"http://{site.host}/drip", media_timeout=0.3)
    urls = [f"http://{site.host}/{name}" for name in "ab"]
    with pytest.raises(ValueError, match=r"/b'.*--max-body-bytes"):
        fetch([site.host], *urls, max_body_bytes=2 * len(png(PICTURES[0])) - 1)


@pytest.mark.parametrize(
    "entry", ["*", "https://example.com", "*.example.com", "a.test,b.test", "a.test:port"]
)
def test_an_allow_list_holds_only_hosts(entry):
    with pytest.raises(ValueError, match="takes hosts"):
        fetch([entry])
