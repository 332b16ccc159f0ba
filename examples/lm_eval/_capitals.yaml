# What the three tasks share. lm-eval runs from the repository's root, where this path starts.
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/lm_eval/capitals.jsonl
test_split: test
tag: capitals
doc_to_text: "Question: What is the capital of {{country}}?\nAnswer: The capital is"
