# Gym's stock agent and weather task, with each episode recorded as a rollout.
compaction_address: 127.0.0.1:50051

# Without this, Gym's agents do not say which episode a model call belongs to. It needs an
# absolute model_call_capture_dir on the command line.
observability_enabled: true

policy_model:
  responses_api_models:
    compaction_model:
      entrypoint: app.py
      address: ${compaction_address}

weather_episodes:
  environment_servers:
    compaction_episodes:
      entrypoint: app.py
      address: ${compaction_address}
      agent_server: {type: responses_api_agents, name: weather_agent}
      rollout: {run: weather, group_size: 2, strategy: drop-history-reasoning}

weather_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: weather}
      model_server: {type: responses_api_models, name: policy_model}

weather:
  resources_servers:
    example_single_tool_call:
      entrypoint: app.py
      domain: agent
