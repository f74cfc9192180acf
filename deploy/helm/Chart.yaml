apiVersion: v2
name: shf
description: Forwards messages from a broker to HTTP endpoints
type: application
version: 0.2.0
appVersion: "0.2.0"
