"""A beam search over thoughts, in which the model rates each of its own steps.

python examples/tree_of_thought.py http://127.0.0.1:8000
"""

import sys

import kvrelay as sgl


@sgl.function
def think(s: sgl.State, problem: str, depth: int = 2, branches: int = 3, beam: int = 2) -> str:
    s += f"Problem: {problem}\nWe solve it one step at a time.\n"
    frontier = [s]
    for step in range(1, depth + 1):
        thoughts = [fork for state in frontier for fork in state.fork(branches)]
        ratings = []
        for thought in thoughts:
            thought += f"Step {step}:" + sgl.gen("step", max_tokens=24, stop="\n") + "\n"
            (rating,) = thought.fork()  # so that the question stays out of the thought itself
            rating += "Is this step right? Answer:" + sgl.select("is_right", [" yes", " no"])
            ratings.append(rating)
        # Nothing has been read so far, so all of this level's calls run together.
        ranked = sorted(zip(thoughts, ratings, strict=True), key=lambda pair: doubt(pair[1]))
        frontier = [thought for thought, _ in ranked[:beam]]
    best = frontier[0]
    best += "Answer:" + sgl.gen("answer", max_tokens=16, stop="\n", temperature=0)
    return best.text()


def doubt(rating: sgl.State) -> float:
    yes, no = rating.get_meta_info("is_right")["normalized_prompt_logprobs"]
    return float(no - yes)


if __name__ == "__main__":
    sgl.set_default_backend(sgl.RuntimeEndpoint(sys.argv[1]))
    problem = "A train goes 60 km in 40 minutes. How far does it go in an hour?"
    print(think.run(problem, temperature=0.8, seed=0).ret_value)
