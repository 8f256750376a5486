"""A rank: one worker process of a pool. It owns some of the atoms, and computes their energies and forces.

A request from the driver passes through these, from the outside in:

    main.py          the process and its loop: receive a request, run its job, send the reply
    driver_line.py   DriverLine: the channel to the driver, and the heartbeats that go down it
    jobs/            one file for each kind of request, and the table that finds it
    state.py         RankState: what the rank keeps from one job to the next
    evaluator.py     Evaluator: adds up a list of terms over one graph
    terms.py         Term, a part of the energy: ModelTerm for a model, and D3Term for dispersion
    planned_term.py  PlannedTerm: a built-in network, whose steps replay a plan
    committee_term.py
                     CommitteeTerm: the mean of several models
    plans.py         Plans: keeps a network's plan for each neighbour list
    differences.py   ForceDifferences: Hessian products on the fused kernels
    plain_flux.py    the heat flux under autograd

Batches put whole structures into one graph:

    batcher.py       Batcher: joins them for the evaluator, and keeps each one's faults to itself

Dynamics puts a loop around the evaluator:

    stepper.py       Stepper: makes whole steps, and rebuilds the neighbour lists when they are spent
    inner_steps.py   InnerSteps: the inner model's part in multiple time steps
    company.py       Company: the sums that the ranks take together meanwhile

Training has its own passes:

    trainer.py       Trainer: turns a request's structures into graphs, and its weights into a network
    lesson.py        Lesson: one graph's results, and the gradient of their loss

The evaluator and the terms know nothing of messages or of the driver. These files help the jobs:

    rendezvous.py    DriverStore: the ranks find each other through the driver
    device.py        opens the rank's CPU or GPU
    nccl.py          joins the GPUs, or has all ranks do without
    loading.py       turns a model's bytes into a term
    memory.py        estimates the memory of a step
    contacts.py      finds atoms that are too close together
    refusal.py       Refusal: the exception by which all ranks give up a job together

convert.py is a program of its own, which `gpcalc models` runs to convert a checkpoint.
"""
