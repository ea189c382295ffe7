/* SPDX-License-Identifier: MIT */
/* The benchmarks. Each runs its comparisons and states its targets; main.c names them. */
#ifndef BENCH_BENCH_H
#define BENCH_BENCH_H

void bench_single(void);
void bench_pair(void);
void bench_crowd(void);
void bench_hold(void);
void bench_kill_small(void);
void bench_kill_large(void);
void bench_search(void);
void bench_memory(void);
void bench_several(void);
void bench_shapes(void);
void bench_rules(void);
void bench_passed(void);
void bench_alternate(void);
void bench_rare(void);
void bench_scale(void);
void bench_run(void);
void bench_jobserver(void);
void bench_queue(void);
void bench_waiting(void);
void bench_messages(void);
void bench_metrics(void);
void bench_trace(void);
void bench_exit(void);
void bench_policies(void);
void bench_redis_1(void);
void bench_redis_16(void);
void bench_redis_64(void);
void bench_redis_think(void);
void bench_postgres_1(void);
void bench_postgres_16(void);
void bench_postgres_64(void);
void bench_postgres_think(void);
void bench_postgres_tls(void);
void bench_cluster_borrow(void);
void bench_cluster_run(void);
void bench_cluster_contend(void);
void bench_cluster_move(void);
void bench_cluster_scale(void);
void bench_python(void);
void bench_adapters(void);

#endif
