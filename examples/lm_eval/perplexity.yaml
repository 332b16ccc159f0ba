include: _capitals.yaml
task: capitals_perplexity
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "The capital of {{country}} is {{capital}}."
metric_list:
  - metric: word_perplexity
  - metric: bits_per_byte
