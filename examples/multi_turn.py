"""Two questions in one conversation, streamed.

python examples/multi_turn.py http://127.0.0.1:8000
"""

import sys

import kvrelay as sgl


@sgl.function
def interview(s: sgl.State, first: str, second: str) -> None:
    s += sgl.system("You answer in one sentence.")
    s += sgl.user(first)
    s += sgl.assistant(sgl.gen("first_answer", max_tokens=40))
    s += sgl.user(second)
    s += sgl.assistant(sgl.gen("second_answer", max_tokens=40))


if __name__ == "__main__":
    sgl.set_default_backend(sgl.RuntimeEndpoint(sys.argv[1]))
    state = interview.run("What is the capital of Portugal?", "Name a river there.", stream=True)
    for piece in state.text_iter():
        print(piece, end="", flush=True)
