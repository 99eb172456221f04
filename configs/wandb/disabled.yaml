mode: disabled

# For the run that gradcapture starts when the job has none of its own.
project: null
entity: null
name: null
group: null
