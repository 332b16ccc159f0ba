include: _capitals.yaml
task: capitals_generate
output_type: generate_until
doc_to_target: " {{capital}}"
generation_kwargs:
  until: [".", ",", "\n"]
  do_sample: false
  max_gen_toks: 8
metric_list:
  - metric: exact_match
