"""Several chains of thought vote on the answer. The program is async.

python examples/self_consistency.py http://127.0.0.1:8000
"""

import asyncio
import sys
from collections import Counter

import kvrelay as sgl


@sgl.function
async def vote(s: sgl.State, question: str, chains: int = 5) -> tuple[str, int]:
    s += sgl.user(question) + sgl.assistant_begin()
    forks = s.fork(chains)
    forks += "Step by step:" + sgl.gen("steps", max_tokens=40)
    forks += "\nSo the answer is " + sgl.gen_int("answer", max_tokens=4) + sgl.assistant_end()
    forks.join()
    return Counter(await s.get("answer")).most_common(1)[0]


if __name__ == "__main__":
    sgl.set_default_backend(sgl.RuntimeEndpoint(sys.argv[1]))
    question = "Ann has 3 bags of 4 apples. How many apples has she?"
    state = asyncio.run(vote.run_async(question, temperature=0.7, seed=0))
    print("{} with {} votes".format(*state.ret_value))
