mode: disabled
tensors: false # true also uploads what capture.tensors saved

# For the run that gradcapture starts when the job has none of its own.
project: null
entity: null
name: null
group: null
