"""Pure checks of a launch, from its facts and its plan."""
