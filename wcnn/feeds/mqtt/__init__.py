"""MQTT: subscribing to values, publishing readings and replaying files."""
