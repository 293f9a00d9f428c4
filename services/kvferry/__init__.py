"""kvferry: a disaggregated LLM serving cluster for tool-calling agents."""
