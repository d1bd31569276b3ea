import ctypes

from greenroom.native.library import library

PENDING = 600


def poll(answer, seconds):
    return library().gr_poll(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(answer), 7, PENDING, seconds)


def test_the_first_other_answer_ends_the_wait():
    answers = [0, 700, PENDING, PENDING]
    assert poll(lambda handle: answers.pop() if handle == 7 else -1, 600) == 700 and answers == [0]


def test_so_does_the_limit():
    assert poll(lambda handle: PENDING, 0.01) == PENDING
