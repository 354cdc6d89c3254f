"""Tools, and a call of one."""


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters, **more}}


WEATHER = tool("weather", {"town": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "minimum": 1, "maximum": 7}})
CLOCK = tool("clock", {"zone": {"type": "string", "maxLength": 3}})
CALL = '<tool_call>\n{"name": "weather", "arguments": {"town": "Oslo", "days": 2}}\n</tool_call>'
PARSED = {"name": "weather", "arguments": '{"town": "Oslo", "days": 2}'}


def saying(text):
    return [{"role": "user", "content": f"SAY({text})SAY"}]
