"""How often the verdict names the fault that was imposed. See docs/benchmarks.md."""
