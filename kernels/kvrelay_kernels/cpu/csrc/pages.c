// Copies of pages between a pool that is laid out by head and the order in which pages travel.
#include "threads.h"
#include "vector.h"

typedef struct {
  bool into_pool;
  int planes, kv_heads, pool_pages, page_size, head_bytes;
  const int32_t *pages;
  char *pool;  // [planes, kv_heads, pool_pages, page_size, head_bytes]
  char *data;  // [count, planes, page_size, kv_heads, head_bytes]
} Copy;

static void copy_plane_of_page(const void *data, int task) {
  const Copy *job = data;
  ptrdiff_t plane = task % job->planes, page = job->pages[task / job->planes];
  ptrdiff_t bytes = job->head_bytes, page_bytes = job->page_size * bytes;
  for (int head = 0; head < job->kv_heads; head++) {
    char *pooled =
        job->pool + ((plane * job->kv_heads + head) * job->pool_pages + page) * page_bytes;
    char *packed = job->data + (ptrdiff_t)task * job->kv_heads * page_bytes + head * bytes;
    for (int i = 0; i < job->page_size; i++, pooled += bytes, packed += job->kv_heads * bytes)
      memcpy(job->into_pool ? pooled : packed, job->into_pool ? packed : pooled, bytes);
  }
}

// A plane is one layer's keys, or its values. Returns false if a page is not in the pool.
bool copy_pages(int threads, bool into_pool, int count, int planes, int kv_heads, int pool_pages,
                int page_size, int head_bytes, const int32_t *pages, char *pool, char *data) {
  for (int i = 0; i < count; i++)
    if (pages[i] < 0 || pages[i] >= pool_pages) return false;
  Copy job = {into_pool, planes, kv_heads, pool_pages, page_size, head_bytes, pages, pool, data};
  parallel_for(threads, count * planes, copy_plane_of_page, &job);
  return true;
}
