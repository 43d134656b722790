"""Sends each line of its input to Kafka: send.py BROKERS TOPIC"""

import json
import sys

from confluent_kafka import Producer

brokers, topic = sys.argv[1:]
producer = Producer({"bootstrap.servers": brokers, "enable.idempotence": True})
errors = []
for line in sys.stdin.buffer:
    # The key keeps a customer's events in one partition, and so in order.
    key = str(json.loads(line)["value"]["код"])
    producer.produce(topic, line.strip(), key, on_delivery=lambda error, _: errors.append(error))
if producer.flush(60) or any(errors):
    sys.exit("some events were not delivered")
