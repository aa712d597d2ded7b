{% macro compute(code, indent) %}
{% for index in code.operands %}
{{ indent }}const Floats t{{ index }} = load(operand{{ index }} + k, K - k);
{% endfor %}
{% for variable, source in code.statements %}
{{ indent }}const Floats {{ variable }} = {{ source }};
{% endfor %}
{% endmacro %}
// The norm of one row of the input, with a pass over the row for each mean.
void normalize(const {{ types.input }}* row, int64_t K, {% for index in norm.operands %}const {{ types.operands[index] }}* operand{{ index }}, {% endfor %}float* result) {
{% for step, code in passes %}
  Floats {{ step.name }} = {};
{% if step.is_mean %}
  for (int64_t k = 0; k < K; k += LANES) {
    const Floats x = load(row + k, K - k);
{{ compute(code, "    ") }}    {{ step.name }} += first_lanes({{ code.result }}, K - k);
  }
  {{ step.name }} = splat(total({{ step.name }}) / K);
{% else %}
  {
{{ compute(code, "    ") }}    {{ step.name }} = {{ code.result }};
  }
{% endif %}
{% endfor %}
  for (int64_t k = 0; k < K; k += LANES) {
    const Floats x = load(row + k, K - k);
{{ compute(last_pass, "    ") }}    store(result + k, {{ last_pass.result }});
  }
}
