"""carpool compared with NVFlare and Flower, on the same workload and the same build of torch.

Deployed: 8 sites as separate processes on loopback, with TLS. The model is one flat tensor, and a site adds
noise to it instead of training. Keys and configuration are generated beforehand.

  start   from no process running to the end of round 1: server or relay, sites, and the operator's
          command that builds the model and submits it
  round   from the end of one round to the end of the next, by the server's or orchestrator's log
  memory  PSS of every process of the system while rounds run; the command that submitted has exited
  upload  what one site sends in a round: every byte of carpool's messages, but only NVFlare's tensor

Simulated: the whole command, which trains the shipped LSTM on the demo dataset in 8 sites, then fine-tunes
and scores it. Flower runs carpool's LocalTrainer, so the batches and steps are the same. It receives the data
already partitioned, and does no encryption, clustering, baselines or report. Both are also run with the model
that does no training, which isolates each framework's overhead. `no_framework` runs Flower's steps in a plain
process pool, which bounds the speedup that any simulator could achieve over Flower.

It needs Linux, with `unshare`, `ip` and `nats-server`, and either root or user namespaces.
"""
