name: warehouse
version: "1.0"
config-version: 2
profile: warehouse
