"""A batch of questions behind the same worked examples, which are computed once.

python examples/few_shot.py http://127.0.0.1:8000
"""

import sys

import kvrelay as sgl

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Norway": "Oslo",
    "Canada": "Ottawa",
}
SHOTS = "".join(
    f"Q: What is the capital of {key}?\nA: {value}\n" for key, value in CAPITALS.items()
)


@sgl.function
def answer(s: sgl.State, shots: str, question: str) -> None:
    s += f"{shots}Q: {question}\nA:" + sgl.gen("answer", max_tokens=8, stop="\n")


if __name__ == "__main__":
    sgl.set_default_backend(sgl.RuntimeEndpoint(sys.argv[1]))
    countries = "Italy", "Egypt", "Spain", "Chile"
    batch = [{"question": f"What is the capital of {each}?"} for each in countries]
    states = answer.bind(shots=SHOTS).run_batch(batch, temperature=0, progress_bar=True)
    for country, state in zip(countries, states, strict=True):
        print(f"{country}:{state['answer']}")
