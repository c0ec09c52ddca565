import pytest

from rolltap.router.fleet.addresses import normal_url, resolve


@pytest.mark.parametrize(
    ("given", "expected"),
    [("GRPC://Worker-1.local:7402/", "grpc://worker-1.local:7402"), ("https://[::1]:0443", "https://[::1]:443")],
)
def test_a_url_gets_its_canonical_spelling(given, expected):
    assert normal_url(given) == expected


@pytest.mark.parametrize(
    "url",
    [
        *("a:1", "ftp://a:1", "grpc://a", "grpc://a:0", "grpc://a b:1", "grpc://me@a:1", "grpc://[::1:1"),
        *("grpc://a:1/v1", "grpc://a:1//", "grpc://a:1?", "grpc://a:1#", " grpc://a:1", "grpc://a\t:1", "grpc://a:1\n"),
        f"grpc://{'a' * 291}:1",
    ],
)
def test_anything_but_a_scheme_host_and_port_is_refused(url):
    assert normal_url(url) is None


@pytest.mark.parametrize("url", ["grpc://127.0.0.1:7402", "http://[::1]:80"])
async def test_an_ip_address_resolves_to_itself(url):
    assert await resolve(url) == {url}
