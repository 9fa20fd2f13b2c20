"""`plait bench`. Not a public API; docs/performance.md gives the method."""
