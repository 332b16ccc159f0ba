// Runs the calls that graphs.py has recorded.
#include "ops.h"

// library.py has the same ops in the same order, and declares the same fields.
typedef enum { EMBED, LINEAR, BATCHED, EXPERTS, NORM, ACTIVATION, ROPE, ATTENTION, LORA } Op;

typedef union {
  int i;
  float f;
  void *p;
} Argument;

typedef struct {
  Op op;
  Argument arguments[9];  // those after `threads`
} Call;

// Returns false if `embed` does.
bool replay(int threads, int count, const Call *calls) {
  for (const Call *call = calls; call < calls + count; call++) {
    const Argument *a = call->arguments;
    switch (call->op) {
      case EMBED:
        if (!embed(threads, a[0].p, a[1].i, a[2].i, a[3].p, a[4].p)) return false;
        break;
      case LINEAR: linear(threads, a[0].p, a[1].i, a[2].i, a[3].p, a[4].p, a[5].p); break;
      case BATCHED: batched_linear(threads, a[0].p, a[1].i, a[2].i, a[3].p, a[4].p); break;
      case EXPERTS:
        mix_experts(threads, a[0].p, a[1].p, a[2].i, a[3].i, a[4].p, a[5].p, a[6].p, a[7].p);
        break;
      case NORM:
        add_rms_norm(threads, a[0].i, a[1].i, a[2].i, a[3].f, a[4].p, a[5].p, a[6].p, a[7].p,
                     a[8].p);
        break;
      case ACTIVATION: activate(threads, a[0].i, a[1].i, a[2].i, a[3].p, a[4].p, a[5].p); break;
      case ROPE:
        rope_and_store(threads, a[0].p, a[1].f, a[2].i, a[3].i, a[4].p, a[5].p, a[6].p, a[7].p,
                       a[8].p);
        break;
      case ATTENTION:
        paged_attention(threads, a[0].p, a[1].i, a[2].i, a[3].f, a[4].p, a[5].p, a[6].p, a[7].p);
        break;
      case LORA: add_lora(threads, a[0].p, a[1].i, a[2].p, a[3].p, a[4].p); break;
    }
  }
  return true;
}
