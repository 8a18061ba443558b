# Each item of `tasks` holds one task's env arguments. Without `tasks`, each of the n_envs copies of the env is a task.
default:
  policy: MlpPolicy
  n_timesteps: 1e5

sb3_trust/TwoRooms-v0:
  policy: MlpPolicy
  n_timesteps: 2e4
  gamma: 0.95
  tasks:
    - goal: [0, 0]
    - goal: [6, 1]
    - goal: [0, 6]
    - goal: [6, 7]
