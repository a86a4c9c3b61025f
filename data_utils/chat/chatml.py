"""The template of `--chat-template chatml`. Tool calls are JSON between tags, which serving engines can parse."""

CHATML = r"""
{%- set has_system = messages[0].role == "system" %}
{%- if has_system or tools %}
    {{- "<|im_start|>system\n" + (messages[0].content if has_system else "") }}
    {%- if tools %}
        {{- ("\n\n" if has_system else "") + "You can call these tools:" }}
        {%- for tool in tools %}
            {{- "\n" + tool | tojson }}
        {%- endfor %}
    {%- endif %}
    {{- "<|im_end|>\n" }}
{%- endif %}
{%- for message in messages[1 if has_system else 0 :] %}
    {{- "<|im_start|>" + message.role + "\n" }}
    {%- if message.reasoning_content %}
        {{- "<think>\n" + message.reasoning_content + "\n</think>\n\n" }}
    {%- endif %}
    {{- message.content or "" }}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {{- ("\n" if message.content or not loop.first else "") + "<tool_call>\n" }}
        {{- '{"name": ' + function.name | tojson + ', "arguments": ' }}
        {{- (function.arguments if function.arguments is string else function.arguments | tojson) + "}\n</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\n" }}
{%- endif %}
""".strip()
