import bisect
import random

import pytest

from fedbeam.storage.listing import list_all

PAGE = 50
NAMES = {
    "counted": lambda draw, n: f"client-{n:06d}.ckpt",
    "unpadded": lambda draw, n: str(n),
    "hashes": lambda draw, n: draw.randbytes(8).hex(),
    "nested": lambda draw, n: f"{draw.choice(['eu', 'eu-west', 'us', 'é'])}/{n % 7}/{n}",
    "prefixes of each other": lambda draw, n: "".join(draw.choices("a0", k=draw.randint(1, 16))),
}


def pages_from(names, start):
    for at in range(start, len(names) + 1, PAGE):
        yield [(name, {"size": len(name)}) for name in names[at : at + PAGE]]


@pytest.mark.parametrize("kind", NAMES)
def test_ranges_give_every_name_for_few_more_requests(kind):
    draw, requests = random.Random(0), []
    names = sorted({NAMES[kind](draw, number) for number in range(20_000)})

    def pages_after(name):
        for page in pages_from(names, bisect.bisect(names, name)):
            requests.append(name)
            yield page

    assert list_all(pages_after) == {name: len(name) for name in names}
    assert len(set(requests)) > 2
    assert len(requests) < 2 * len(names) / PAGE


@pytest.mark.parametrize("sorted_names", [0, 3000, 5000])
def test_a_store_that_ignores_the_start_or_the_order_loses_no_name(sorted_names):
    names = [f"c{number:04d}" for number in range(5000)]
    names[sorted_names:] = names[sorted_names:][::-1]

    assert list_all(lambda _: pages_from(names, 0)).keys() == set(names)
