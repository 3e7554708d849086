"""The servers that tests start: Kafka, Redis, Docker, S3, an image registry, a package index and a proxy."""
