// Parses the Tools field.

function parseTools(text) {
  let value;
  try {
    value = JSON.parse(text.trim() || "[]");
  } catch (error) {
    throw new Error(`Tools is not valid JSON: ${error.message}`);
  }
  return [value?.tools ?? value].flat().map((tool, index) => {
    const definition = tool?.function ?? tool;
    if (typeof definition?.name !== "string") {
      throw new Error(`Tools: entry ${index + 1} must be an object with a string "name".`);
    }
    // Anthropic's tools have `input_schema` in place of `parameters`.
    return { type: "function", function: { parameters: definition.input_schema, ...definition } };
  });
}

/** Return the request fields for `text`, which holds one tool or a list of them. */
export function getToolFields(text, toolChoice) {
  const tools = parseTools(text);
  if (tools.length) return { tools, tool_choice: toolChoice, parallel_tool_calls: toolChoice !== "required" };
  if (toolChoice === "required") throw new Error("Tools is empty, but the model must call a tool.");
  return {};
}
