"""Works out which topics of a bag belong to one physical sensor, and which to none."""
