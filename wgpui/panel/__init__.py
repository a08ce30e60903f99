"""Tuning, benchmarks and recordings as jobs store them, for the pages and the commands alike. No Gradio, no plotly."""
