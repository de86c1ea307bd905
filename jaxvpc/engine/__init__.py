"""From a model and a design to a program: the schedule, its packing, and the dosing walk."""
