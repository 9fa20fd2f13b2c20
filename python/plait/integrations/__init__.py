"""plait inside other libraries. Each package imports its library; `import plait` imports none."""
