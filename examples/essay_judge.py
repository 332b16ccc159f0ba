"""An essay is judged on three dimensions at once, and the notes are merged into a typed verdict.

python examples/essay_judge.py http://127.0.0.1:8000
"""

import sys
from typing import Annotated, Literal

from msgspec import Meta, Struct

import kvrelay as sgl

DIMENSIONS = "clarity", "originality", "evidence"
ESSAY = """Cities should plant more trees. A street with a full canopy is cooler in summer, and its
drains cope better with a storm, since leaves hold back the first rain. People walk more where there
is shade, and shops on those streets do better for it. Trees cost money to prune and their roots
lift pavements, but a city pays for heat and floods in any case. It had better pay for trees."""


class Verdict(Struct):
    summary: Annotated[str, Meta(max_length=80)]
    grade: Literal["A", "B", "C", "D"]


@sgl.function
def judge(s: sgl.State, essay: str) -> None:
    s += sgl.system(f"You judge this essay:\n{essay}")
    forks = s.fork(len(DIMENSIONS))  # the essay is computed once
    for fork, dimension in zip(forks, DIMENSIONS, strict=True):
        fork += sgl.user(f"Comment on its {dimension} in one sentence.")
        fork += sgl.assistant(sgl.gen("note", max_tokens=32))
    forks.join()

    notes = "\n".join(f"{name}: {note}" for name, note in zip(DIMENSIONS, s["note"], strict=True))
    s += sgl.user(f"{notes}\nSum these notes up and give a grade, as JSON.")
    s += sgl.assistant(sgl.gen("verdict", schema=Verdict))


if __name__ == "__main__":
    sgl.set_default_backend(sgl.RuntimeEndpoint(sys.argv[1]))
    print(judge.run(ESSAY, temperature=0)["verdict"])
