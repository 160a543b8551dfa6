package mutate

import (
	"fmt"
	"regexp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

const (
	// SparkOperatorLabel is on the pods of kubeflow's Spark operator.
	SparkOperatorLabel = "sparkoperator.k8s.io/launched-by-spark-operator"
	// SparkApplicationEnv is set in Spark's own container, whatever a template has named it.
	SparkApplicationEnv = "SPARK_APPLICATION_ID"

	// rapidsProperty starts a Java option that gives the RAPIDS plugin of one
	// executor a pool setting. Spark hands a plugin the settings under this
	// prefix, and lets those from the driver, which are the user's, replace them.
	rapidsProperty = "-Dspark.plugins.internal.conf.com.nvidia.spark.SQLPlugin.spark.rapids.memory.gpu."
	// firstRAPIDSOption numbers our options well past Spark's own.
	firstRAPIDSOption = 9000
)

var envReference = regexp.MustCompile(`\$\(([^()]+)\)`)

func isSparkContainer(c *container) bool {
	return slices.Contains(sparkContainers, c.Name) || hasEnv(c.Env, SparkApplicationEnv)
}

// finishSpark applies the rules that are for Spark's pods alone.
func (e *editor) finishSpark() {
	role := e.pod.Labels[sparkRoleLabel]
	if role == "" {
		return
	}
	i := slices.IndexFunc(e.containers, isSparkContainer)
	if i < 0 {
		return
	}
	own := e.containers[i]
	if e.pod.Labels[SparkOperatorLabel] == "true" {
		e.dropDoubles(own)
	}
	if role == "executor" && own.ask.Cards > 0 && own.ask.MemoryFraction != percent(100) {
		e.sizeRAPIDSPool(own)
	}
}

// dropDoubles removes what the operator's webhook has added although the template had it.
func (e *editor) dropDoubles(c *container) {
	spec := &e.pod.Spec
	count := func() int { return len(spec.Tolerations) + len(spec.HostAliases) + len(c.EnvFrom) + len(c.Env) }
	before := count()
	spec.Tolerations = lastOfEach(spec.Tolerations)
	spec.HostAliases = lastOfEach(spec.HostAliases)
	c.EnvFrom = lastOfEach(c.EnvFrom)
	c.Env = lastVariables(c.Env)
	if count() < before {
		e.Changes = append(e.Changes, Change{
			What: "removed doubled tolerations, variables and host aliases", Cause: "the Spark operator's webhook added them again", Minor: true,
		})
	}
}

// lastOfEach keeps the last of equal items, which is the one that counts.
func lastOfEach[T any](items []T) []T {
	var kept []T
	later := sets.New[string]()
	for _, item := range slices.Backward(items) {
		if text := asJSON(item); !later.Has(text) {
			later.Insert(text)
			kept = append(kept, item)
		}
	}
	slices.Reverse(kept)
	return kept
}

// lastVariables is lastOfEach, but spares a variable to which one between it and its double refers.
func lastVariables(env []corev1.EnvVar) []corev1.EnvVar {
	var kept []corev1.EnvVar
	later := map[string]sets.Set[string]{}
	for _, variable := range slices.Backward(env) {
		if later[variable.Name] == nil {
			later[variable.Name] = sets.New[string]()
		}
		text := asJSON(variable)
		if later[variable.Name].Has(text) {
			continue
		}
		later[variable.Name].Insert(text)
		kept = append(kept, variable)
		for _, reference := range envReference.FindAllStringSubmatch(variable.Value, -1) {
			delete(later, reference[1])
		}
	}
	slices.Reverse(kept)
	return kept
}

// sizeRAPIDSPool gives RAPIDS defaults that fit the share on whichever card the
// executor gets. Spark's entrypoint passes each SPARK_JAVA_OPT_ variable to
// Java, and without the plugin they do nothing.
func (e *editor) sizeRAPIDSPool(c *container) {
	const part = "$(" + memoryFractionEnv + ")"
	had := len(c.Env)
	for i, setting := range []string{"allocFraction=" + part, "maxAllocFraction=" + part, "minAllocFraction=0"} {
		if name := fmt.Sprint("SPARK_JAVA_OPT_", firstRAPIDSOption+i); !hasEnv(c.Env, name) {
			c.Env = append(c.Env, corev1.EnvVar{Name: name, Value: rapidsProperty + setting})
		}
	}
	if len(c.Env) > had {
		e.change("it is a Spark executor with a share", "container %s: sized the RAPIDS pool, should it have one", c.Name)
	}
}
