"""One module for each section, with a function run(bench)."""

NAMES = [
    *"cell load pool sessionless memory languages gateway failover fleet".split(),
    *"scaling replay durable backlog blocked endurance".split(),
]
