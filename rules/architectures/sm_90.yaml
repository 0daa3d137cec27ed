name: sm_90
example_card: H100
multiprocessors: 132
shared_memory_bytes: 232448 # the most that one block may ask for
registers: 65536 # for a block
threads: 1024 # in a block

limits:
  - id: wgmma-operand-race
    when: operand_races > 0
    problem: "{{ name }} overwrites the register operand of a wgmma that is still in flight"
    fix: put a wgmma.wait_group 0 between each tl.dot and the code that computes the next one's left operand
    warning: >-
      Under Triton 3.6, a loop that computes the left operand of `tl.dot` can overwrite it while the previous
      product is still reading it, and is then rejected. Compute the right operand instead, or look up wgmma-operand-race.
