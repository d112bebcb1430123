"""Whose call `llm.kv.last` shows. Each prompt has a length of its own, which names its call."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers.support import cached


@pytest.fixture
def llm(models):
    return cached(models["dense"], disk_bytes=0)


def ask(llm, length, **arguments):
    return llm("x" * length, max_tokens=2, **arguments)


def seen(llm):
    return llm.kv.last.prompt_tokens


def on_a_new_thread(action, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action, *arguments).result()


def test_each_thread_sees_its_own_call(llm):
    all_have_asked = threading.Barrier(3, timeout=60)

    def work(length):
        ask(llm, length)
        all_have_asked.wait()
        return seen(llm)

    ask(llm, 9)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, [1, 2, 3])) == [1, 2, 3]
    assert seen(llm) == 9


def test_one_who_has_made_no_call_sees_anyones(llm):
    assert llm.kv.last is None
    on_a_new_thread(ask, llm, 4)
    assert seen(llm) == 4


def test_each_task_sees_its_own_call_and_those_of_work_that_it_awaited(llm):
    async def work(length, go_on):
        ask(llm, length)
        await go_on.wait()
        return seen(llm)

    async def main():
        ask(llm, 9)
        go_on = asyncio.Event()
        tasks = [asyncio.create_task(work(length, go_on)) for length in (1, 2, 3)]
        await asyncio.sleep(0)
        assert seen(llm) == 9
        go_on.set()
        assert (await asyncio.gather(*tasks), seen(llm)) == ([1, 2, 3], 3)
        await asyncio.to_thread(ask, llm, 5)
        on_a_new_thread(ask, llm, 6)
        assert seen(llm) == 5

    ask(llm, 8)
    asyncio.run(main())
    assert seen(llm) == 5


def test_a_stream_shows_to_its_reader_and_to_its_maker_until_that_calls_again(llm):
    def read(stream):
        list(stream)
        return seen(llm)

    ask(llm, 1)
    stream = ask(llm, 2, stream=True)
    assert seen(llm) == 1
    assert on_a_new_thread(read, stream) == seen(llm) == 2
    handed_over, kept = ask(llm, 3, stream=True), ask(llm, 4, stream=True)
    ask(llm, 5)
    assert (on_a_new_thread(read, handed_over), seen(llm)) == (3, 5)
    assert read(kept) == 4
