apiVersion: v2
name: tailrace
description: Loads a Greenplum warehouse in parallel, exactly once
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
