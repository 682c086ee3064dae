"""Fetches http and https images, from the hosts that the operator has listed and no others.

Redirects are followed here and not by the library, so that each is checked like the first address.
"""

import asyncio
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NoReturn

from engine_core.frontend.pipeline.images import limits
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.extras import require_for_images

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession
    from yarl import URL

_REDIRECTS = (301, 302, 303, 307, 308)


def is_web_address(image: Any) -> bool:
    return isinstance(image, str) and image[:8].lower().startswith(("http://", "https://"))


async def download_images(
    images: Sequence[Any], allowed_media_domains: Collection[str]
) -> list[Any]:
    """The same images, with the file's bytes in place of each web address."""
    addresses = dict.fromkeys(filter(is_web_address, images))
    if not addresses:
        return list(images)
    if len(images) > limits.MAX_IMAGES:
        checks.refuse("messages", f"given at most {limits.MAX_IMAGES} images", len(images))

    require_for_images("aiohttp", "messages")
    import aiohttp  # it takes a fifth of a second

    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session:
        download = _Download(session, allowed_media_domains)
        try:
            async with asyncio.timeout(limits.MAX_DOWNLOAD_SECONDS):
                for address in addresses:
                    addresses[address] = await download.fetch(address)
        except TimeoutError:
            _refuse(address, f"a request's images have {limits.MAX_DOWNLOAD_SECONDS:g} seconds")
        except InvalidRequestError:
            raise
        except (aiohttp.ClientError, OSError, ValueError) as error:
            _refuse(address, f"{type(error).__name__}: {str(error)[:200]}")
    return [addresses[image] if is_web_address(image) else image for image in images]


def download_images_blocking(
    images: Sequence[Any], allowed_media_domains: Collection[str]
) -> list[Any]:
    if not any(map(is_web_address, images)):
        return list(images)
    with ThreadPoolExecutor(1) as thread:  # the caller's may have a loop, as in a notebook
        return thread.submit(asyncio.run, download_images(images, allowed_media_domains)).result()


class _Download:
    """One request's fetches, which share its allowance of bytes."""

    def __init__(self, session: "ClientSession", hosts: Collection[str]) -> None:
        self._session = session
        self._hosts = {host.lower() for host in hosts}
        self._bytes_left = limits.MAX_DOWNLOAD_BYTES

    async def fetch(self, address: str) -> bytes:
        # The object that is checked is the one that is dialled, so no two parsers can disagree.
        from yarl import URL

        url = URL(address)
        for _ in range(1 + limits.MAX_REDIRECTS):
            self._check(address, url)
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._read(address, response)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    _refuse(address, f"its server answered with status {response.status}")
                url = url.join(URL(response.headers["Location"]))
        _refuse(address, f"it redirects more than {limits.MAX_REDIRECTS} times")

    def _check(self, address: str, url: "URL") -> None:
        if url.scheme not in ("http", "https"):
            _refuse(address, f"it redirects to the scheme {url.scheme[:20]!r}")
        if self._hosts.isdisjoint((url.raw_host, url.host, f"{url.host}:{url.port}")):
            _refuse(
                address,
                f"the host {(url.host or '')[:100]!r} is not in allowed_media_domains. "
                "Send a data URL, or ask the operator to list the host",
            )

    async def _read(self, address: str, response: "ClientResponse") -> bytes:
        limit = min(limits.MAX_FILE_BYTES, self._bytes_left)
        content = bytearray()
        async for piece in response.content.iter_chunked(2**16):
            content += piece
            if max(len(content), response.content_length or 0) > limit:
                _refuse(
                    address,
                    f"an image may have {limits.MAX_FILE_BYTES} bytes, and a request's images "
                    f"{limits.MAX_DOWNLOAD_BYTES} in all",
                )
        self._bytes_left -= len(content)
        return bytes(content)


def _refuse(address: str, cause: str) -> NoReturn:
    message = f"Cannot fetch the image_url {address[:200]!r}: {cause}."
    raise InvalidRequestError(message, "messages") from None
