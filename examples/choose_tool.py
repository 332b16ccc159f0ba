"""The model picks a tool, and plain Python branches on its choice.

python examples/choose_tool.py http://127.0.0.1:8000
"""

import math
import sys

import kvrelay as sgl


@sgl.function
def assist(s: sgl.State, question: str) -> str:
    s += sgl.user(question)
    with s.assistant():
        s += "The best tool for this is a" + sgl.select("tool", [" calculator", " search engine"])
        if s["tool"] == " calculator":
            s += ". I will work out " + sgl.gen("product", regex=r"\d{1,4} \* \d{1,4}")
            return f"calculator: {s['product']} = {math.prod(map(int, s['product'].split('*')))}"
        s += ". I will search for " + sgl.gen_string("query", max_tokens=20)
        return f"search: {s['query']}"


if __name__ == "__main__":
    sgl.set_default_backend(sgl.RuntimeEndpoint(sys.argv[1]))
    for question in ("What is 127 times 49?", "Who wrote Middlemarch?"):
        print(assist.run(question, temperature=0).ret_value)
